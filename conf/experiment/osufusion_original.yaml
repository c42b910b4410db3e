# @package _global_
# The 1.28 billion parameters and the training settings of fauzanardh/OsuFusion.
defaults:
  - /defaults/osufusion
  - override /recipe: osufusion

run_dir: runs/osufusion_original
required: [data.root]
keep_checkpoints: 5

assumed:
  data: {}

model:
  width: 512
  depth: 3
  heads: 16
  head_width: 64
  attention_from: 0
  objective: diffusion
  audio_skips: false
  pulses: false

data:
  rerate: true
  augment: false

sample:
  solver: null  # ddim, or for a flow midpoint
  mu: 0.0
  guidance: 2.0

trainer:
  gradient_clip_val: null

callbacks:
  ema: null
