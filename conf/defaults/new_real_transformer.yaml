# @package _global_
# For model.from_scratch beside a real text encoder and VAE: DiT's settings, at 256 px.
keep_checkpoints: 3
save_every: 5000
eval_every: 5000

data:
  resolution: 256
  batch_size: 32

optimizer:
  lr: 1.0e-4

schedule:
  warmup_steps: 1000

trainer:
  max_steps: 400000

callbacks:
  ema:
    _target_: lightning_diffusion.callbacks.ema.EMA
    decay: 0.9999
  previews:
    at_start: false
