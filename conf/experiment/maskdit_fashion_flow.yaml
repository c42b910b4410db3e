# @package _global_
# A small DiT with flow matching, the modern block, Mix-FFN and Muon. See docs/fast-training.md.
defaults:
  - maskdit_fashion
  - override /optimizer: muon

run_dir: runs/maskdit_fashion_flow

model:
  width: 64  # In one minute, a smaller network sees enough more examples to do better.
  depth: 3
  heads: 2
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
  mix_ffn: true
data:
  batch_size: 32
optimizer:
  lr: 1.6e-2
  momentum: 0.9
  ns_steps: 3
  betas: [0.9, 0.99]
schedule:
  shape: linear  # over trainer.max_time, however fast the machine is
  warmup_steps: 20
  final_factor: 0.02
trainer:
  max_time: "00:00:01:00"
