# @package _global_
recipe: maskdit
path_keys: [pictures, repa_teacher, weak_model]
text_keys: [class_idx]
prepared_marker: dataset.json
eval_every: 500
save_every: 500
condition_dropout: 0.1  # the share of examples trained without their class, for guidance

model:
  _target_: lightning_diffusion.recipes.maskdit.MaskDiTModule
  network: null  # {_target_: ...}: your own, in the place of the transformer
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
  mask_ratio: null  # 0.5, or 0 for a network that cannot mask
  mask_ratio_min: 0.0
  mask_schedule: constant
  mask_steps: null
  mae_loss_coef: 0.1
  label_dropout: ${condition_dropout}
  # Faster training than the original's; see docs/fast-training.md.
  objective: edm  # or flow
  noise_mean: null
  noise_std: null
  label_init: 0.02
  rms_norm: false
  swiglu: false
  rope: false
  qk_norm: false
  route_ratio: 0.0
  route_start: null
  route_end: null
  repa_weight: 0.0
  repa_teacher: facebook/dinov2-base
  repa_block: null
  repa_hidden: 2048
  repa_width: null
  internal_weight: 0.0  # of an early output layer's loss; 0.5 makes internal_guidance possible
  internal_block: null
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
  pictures: null  # with model.repa_weight: the folder that data.root's latents were prepared from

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
