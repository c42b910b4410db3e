# @package _global_
# A LoRA for Krea 2, at 1,024 px on aspect buckets.
defaults:
  - flux2_klein_lora
  - /defaults/krea2

run_dir: runs/krea2_lora

model:
  pretrained: krea/Krea-2-Raw
