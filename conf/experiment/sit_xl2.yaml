# @package _global_
# SiT-XL/2, which is DiT-XL/2 under flow matching (Ma et al., 2024). NOT YET RUN AT THIS SCALE.
defaults:
  - dit_xl2

run_dir: runs/sit_xl2

model:
  objective: flow
  time_distribution: uniform
  learn_variance: false
sample:
  solver: heun
  steps: 125
