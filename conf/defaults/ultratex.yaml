# @package _global_
# For either stage of UltraTex on a real backbone.
compile: auto
activation_checkpointing: true

data:
  batch_size: 1
  num_workers: 2
  resolution: 512  # as `prepare` renders them

callbacks:
  ema: null
