# @package _global_
# For a real flow transformer, at 1,024 px.
activation_checkpointing: true
save_every: 250
eval_every: 250

model:
  rank: 16
  half_precision_base: true

data:
  batch_size: 1

schedule:
  shape: constant

callbacks:
  previews:
    count: 2
    batch_size: 1
  fid:
    batch_size: 1
