# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=osufusion --help` lists every key.
recipe: osufusion
path_keys: [audio, pretrained, timing]
free_text_keys: [artist, title, version]
prepared_marker: osufusion.json
eval_every: 500
save_every: 500
condition_dropout: 0.5

model:
  _target_: lightning_diffusion.OsuFusionModule
  context_dropout: ${condition_dropout}

data:
  _target_: lightning_diffusion.OsuFusionData
  batch_size: 8
  frames: 256
  augment: true

# A long last Euler step blurs what a small model doubts, and the decoder drops that.
sample:
  solver: euler
  mu: 2.3
  guidance: 1.0

optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.98]
schedule:
  shape: cosine
  warmup_steps: 50
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
  previews:
    count: 3
