# @package _global_
defaults:
  - /shared/captioned_data@data
  - _self_

recipe: latent_unet
path_keys: [embeddings, mask_root, text_encoder]
text_keys: [default_caption, caption_column, image_column]
prepared_marker: encoded.json
eval_every: 500
save_every: 500
condition_dropout: 0.1  # the share of examples trained without their caption, for guidance

model:
  _target_: lightning_diffusion.recipes.latent_unet.LatentUNetModule
  autoencoder: null   # a diffusers hub id or folder; null: a prepared set's own, or for the digits a miniature
  text_encoder: null  # a CLIP, T5 or BERT-like hub id or folder; null: likewise
  max_tokens: 77
  widths: [32, 32]
  attention: null     # true or false for each width; null: all but the first
  depth: 1            # residual blocks in a level
  heads: 2
  unet: null          # further arguments of diffusers' UNet2DConditionModel
  prediction_type: v_prediction
  zero_terminal_snr: true
  beta_schedule: squaredcos_cap_v2
  timesteps: 1000
  min_snr_gamma: null
  offset_noise: 0.0

data:
  _target_: lightning_diffusion.recipes.latent_unet.LatentUNetData

optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
trainer:
  max_steps: 1000
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
sample:
  steps: 20
  guidance: 3.0
  guidance_rescale: 0.7
