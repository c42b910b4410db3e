# @package _global_
# UltraTex's second stage: the autoencoder's decoder learns to work without the background's latents.
run_dir: runs/ultratex_decoder

model:
  _target_: lightning_diffusion.UltraTexDecoderModule
data:
  batch_size: 1
optimizer:
  lr: 1.0e-5
trainer:
  max_steps: 500
callbacks:
  ema: null
