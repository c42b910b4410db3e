# @package _global_
# UltraTex's LoRA for Qwen-Image 2.1, at 2,048 px.
defaults:
  - /shared/ultratex_published
  - /defaults/ultratex_lora
  - override /recipe: ultratex

run_dir: runs/ultratex_qwen21

model:
  backbone: qwen21
  pretrained: Qwen/Qwen-Image-2.1

trainer:
  max_steps: 1000000

callbacks:
  previews:
    also_at: 100
