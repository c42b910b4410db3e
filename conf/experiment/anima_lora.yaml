# @package _global_
# A LoRA for Anima, at 1,024 px on aspect buckets.
defaults:
  - flux2_klein_lora

run_dir: runs/anima_lora

model:
  pretrained: circlestone-labs/Anima-Base-v1.0-Diffusers
