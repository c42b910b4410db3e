# @package _global_
# The original's 1.28 billion parameters and training settings.
defaults:
  - override /recipe: osufusion

run_dir: runs/osufusion_original
compile: auto
required: [data.root]
save_every: 1000
eval_every: 1000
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
data:
  batch_size: 4
  num_workers: 2
  frames: 4096
  rerate: true
sample:
  solver: midpoint  # With the diffusion objective, this stands for ddim.
  mu: 0.0
optimizer:
  lr: 1.0e-5
  betas: [0.9, 0.999]
  weight_decay: 0.01
schedule:
  warmup_steps: 1000
  total_steps: 1000000
trainer:
  max_steps: 1000000
  gradient_clip_val: null
callbacks:
  ema: null
