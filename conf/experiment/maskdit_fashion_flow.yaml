# @package _global_
# maskdit_fashion's encoder with flow matching, the modern block and Muon. See docs/fast-training.md.
defaults:
  - maskdit_fashion
  - override /optimizer: muon

run_dir: runs/maskdit_fashion_flow

model:
  patch: 7  # At this size, 16 whole tokens beat dropping or routing some of 49.
  use_decoder: false
  mask_ratio: 0.0
  objective: flow
  noise_mean: 0.4
  noise_std: 1.1
  label_init: 1.0
  rms_norm: true
  swiglu: true
  rope: true
  qk_norm: true
data:
  batch_size: 48
optimizer:
  lr: 1.2e-2
  momentum: 0.9
  ns_steps: 3
  betas: [0.9, 0.99]
schedule:
  shape: linear  # over trainer.max_time, however fast the machine is
  warmup_steps: 20
  final_factor: 0.1
trainer:
  max_time: "00:00:03:20"
