# @package _global_
# DiT-XL/2 with the options of docs/fast-training.md: 32 examples on each of 8 GPUs. NOT YET RUN AT THIS SCALE.
defaults:
  - maskdit_imagenet256
  - override /optimizer: muon

run_dir: runs/maskdit_imagenet256_fast
published_batch_size: null

model:
  # As in maskdit_fashion_flow:
  use_decoder: false
  mask_ratio: 0.0
  objective: flow
  label_init: 1.0
  mix_ffn: true
  # From the papers' results at this size. Give data.pictures too, or every batch is decoded for the teacher.
  rms_norm: true
  swiglu: true
  rope: true
  qk_norm: true
  route_ratio: 0.5
  repa_weight: 0.5
  repa_width: 768
data:
  batch_size: 32
optimizer:
  lr: 2.0e-4
  betas: [0.9, 0.95]
schedule:
  warmup_steps: 1000
trainer:
  precision: auto
  max_steps: 400000
  gradient_clip_val: 1.0
callbacks:
  posthoc_ema:
    every: 10000
