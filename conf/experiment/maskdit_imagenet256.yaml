# @package _global_
# MaskDiT's ImageNet 256 training: 128 examples on each of 8 GPUs.
defaults:
  - override /recipe: maskdit

run_dir: runs/maskdit_imagenet256
compile: auto
required: [data.root]
published_batch_size: 1024
log_every: 500
save_every: 50000
eval_every: 10000
keep_checkpoints: null

assumed:
  data: {shape: [8, 32, 32], classes: 1000, latents: true}

model:
  preset: DiT-XL/2
  channels: 4
  resolution: 32
  classes: 1000
data:
  batch_size: 128
  num_workers: 4
  val_size: 0
optimizer:
  lr: 1.0e-4
schedule:
  warmup_steps: 0
trainer:
  devices: auto
  precision: 16-mixed
  max_steps: 2000000
callbacks:
  ema:
    decay: 0.9999
    warmup: false
  fid:
    seeds: 0-49999
    features: inception
sample:
  steps: 40
