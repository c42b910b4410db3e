# @package _global_
# UltraTex's first stage: the transformer learns to paint.
model:
  _target_: lightning_diffusion.UltraTexModule
  adapter: none  # The miniature's base is random, so all of it trains.
  keep_ratio: 1.0  # At 64 px there are only three or four key blocks.
  mu: 2.0

optimizer:
  lr: 2.0e-3
schedule:
  shape: cosine
  warmup_steps: 50
trainer:
  max_steps: 1500
callbacks:
  ema:
    decay: 0.99
sample:
  texture_size: 512
