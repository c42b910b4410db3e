# @package _global_
# The original script's training settings. Its network is unknown, so the sizes, rate and sampler are our choice.
defaults:
  - override /recipe: latent_unet

run_dir: runs/latent_unet_original
compile: auto
required: [data.root]
seed: 42
log_every: 2530
eval_every: 5060
save_every: 10120

assumed:
  data: {resolution: 256, autoencoder: stabilityai/sd-vae-ft-mse, text_encoder: google/flan-t5-base}

model:
  widths: [192, 384, 768]
  depth: 2
  heads: 8
data:
  num_workers: 4
optimizer:
  lr: 1.0e-4
schedule:
  warmup_steps: 0
trainer:
  precision: 16-mixed
  max_steps: 5060000
callbacks:
  ema:
    decay: 0.999
    warmup: false
    start_step: 25300
sample:
  steps: 50
  guidance: 7.5
