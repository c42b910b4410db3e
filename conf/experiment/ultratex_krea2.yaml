# @package _global_
# UltraTex's LoRA for Krea 2, at 2,048 px.
defaults:
  - ultratex_qwen21

run_dir: runs/ultratex_krea2

model:
  backbone: krea2
  pretrained: krea/Krea-2-Raw
