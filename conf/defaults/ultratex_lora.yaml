# @package _global_
# For UltraTex's transformer on a real backbone.
model:
  adapter: lora
  keep_ratio: 0.2
  mu: null
  half_precision_base: true

optimizer:
  lr: 1.0e-4
  weight_decay: 0.01

schedule:
  shape: constant
  warmup_steps: 0

sample:
  texture_size: 2048
