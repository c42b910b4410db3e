# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=latent_unet --help` lists every key.
recipe: latent_unet
path_keys: [embeddings, mask_root, text_encoder]
text_keys: [trigger, keep_tokens_separator, default_caption, caption_column, image_column]
prepared_marker: encoded.json
eval_every: 500
save_every: 500
condition_dropout: 0.1

model:
  _target_: lightning_diffusion.LatentUNetModule

data:
  _target_: lightning_diffusion.LatentUNetData
  caption_dropout: ${condition_dropout}

optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
trainer:
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
sample:
  steps: 20
  guidance: 3.0
  guidance_rescale: 0.7
