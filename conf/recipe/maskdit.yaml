# @package _global_
recipe: maskdit
eval_every: 500
save_every: 500

model:
  _target_: lightning_diffusion.recipes.maskdit.MaskDiTModule
  preset: tiny  # or DiT-S/2 ... DiT-H/8; it fills the sizes left at null
  patch: null
  width: null
  depth: null
  heads: null
  decoder_width: null
  decoder_depth: null
  decoder_heads: null
  use_decoder: true
  pad_cls_token: false
  direct_cls_token: false
  mask_ratio: 0.5
  mask_ratio_min: 0.0
  mask_schedule: constant
  mask_steps: null
  mae_loss_coef: 0.1
  label_dropout: 0.1
  # Detected from the data:
  channels: null
  resolution: null
  classes: null
  autoencoder: null

data:
  _target_: lightning_diffusion.recipes.maskdit.MaskDiTData
  root: null
  batch_size: 64
  num_workers: 0
  resolution: null
  conditional: true
  flip: false
  val_size: 0.05
  val_max: 2048
  skip_unreadable: false
  latent_channels: 4

optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
trainer:
  max_steps: 1000
callbacks:
  ema:
    decay: 0.995
sample:
  steps: 18
  guidance: 1.0
