# @package _global_
# Our quickest way to good Fashion-MNIST samples, with maskdit_fashion's encoder. See docs/fast-training.md.
defaults:
  - maskdit_fashion
  - override /optimizer: muon

run_dir: runs/maskdit_fashion_fast

model:
  objective: flow
  use_decoder: false
  mask_ratio: 0.0
  route_ratio: 0.5
data:
  batch_size: 32
optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 20
trainer:
  max_time: "00:00:03:20"
