# @package _global_
# DiT-XL/2 on ImageNet at 256 px, as its paper trains it (Peebles and Xie, 2023). NOT YET RUN AT THIS SCALE.
defaults:
  - maskdit_imagenet256

run_dir: runs/dit_xl2
published_batch_size: 256

model:
  use_decoder: false
  mask_ratio: 0.0
  objective: ddpm
  learn_variance: true
data:
  batch_size: 32
trainer:
  precision: auto
  max_steps: 7000000
sample:
  solver: ancestral
  steps: 250
