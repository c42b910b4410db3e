# @package _global_
# What the full-size UltraTex experiments share.
required: [data.root]
seed: 42
save_every: 1000
eval_every: 2000
compile: auto
activation_checkpointing: true

assumed:
  data: {coverage: [0.085, 1.0]}  # the least and the greatest share of the tokens that an asset keeps

data:
  batch_size: 1
  num_workers: 8
  resolution: 2048
  cache_latents: false   # For the published dataset the cache would take terabytes,
  check_pictures: false  # and opening every picture would take hours.
callbacks:
  ema: null
