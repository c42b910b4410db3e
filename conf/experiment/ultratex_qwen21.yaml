# @package _global_
# UltraTex's LoRA for Qwen-Image 2.1, at 2,048 px.
defaults:
  - /shared/ultratex_published
  - override /recipe: ultratex

run_dir: runs/ultratex_qwen21

model:
  backbone: qwen21
  pretrained: Qwen/Qwen-Image-2.1
  adapter: lora
  keep_ratio: 0.2
  mu: null
  half_precision_base: true
optimizer:
  lr: 1.0e-4
  weight_decay: 0.01
schedule:
  shape: constant
  warmup_steps: 0
trainer:
  max_steps: 1000000
callbacks:
  previews:
    also_at: 100
sample:
  texture_size: 2048
