# @package _global_
# For a real Stable Diffusion.
data:
  batch_size: 4

callbacks:
  previews:
    count: 4
    batch_size: 2
  fid:
    batch_size: 2

sample:
  steps: 25
  guidance: 7.5
