# @package _global_
# What the full-size UltraTex experiments share.
defaults:
  - /defaults/ultratex

required: [data.root]
seed: 42
save_every: 1000
eval_every: 2000

assumed:
  data: {coverage: [0.085, 1.0]}  # the least and the greatest share of the tokens that an asset keeps

data:
  num_workers: 8
  resolution: 2048
  cache_latents: false   # For the published dataset the cache would take terabytes,
  check_pictures: false  # and opening every picture would take hours.