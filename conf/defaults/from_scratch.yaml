# @package _global_
# For a network of a published size that trains from scratch: DiT's learning rate, EMA and length.
compile: auto
save_every: 5000
eval_every: 5000

optimizer:
  lr: 1.0e-4

trainer:
  max_steps: 400000

callbacks:
  ema:
    decay: 0.9999
