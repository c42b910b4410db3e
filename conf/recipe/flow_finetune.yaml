# @package _global_
defaults:
  - /shared/captioned_data@data
  - _self_

recipe: flow_finetune
path_keys: [base_pipeline, mask_root, pretrained, prior_root]
text_keys: [default_caption, caption_column, image_column, class_prompt]
eval_every: 500
save_every: 500
condition_dropout: 0.1  # the share of examples trained without their caption, for guidance

model:
  _target_: lightning_diffusion.recipes.flow_finetune.FlowFinetuneModule
  pretrained: miniature  # or a hub id, a diffusers folder, or a transformer's .safetensors file
  family: null           # flux2, zimage, krea2 or qwen21; null: detected, and flux2 for the miniature
  base_pipeline: null    # has the other parts of a single file; null: the published one
  distilled: null        # whether the base samples in a few unguided steps; null: known from its pipeline or its name
  autoencoder: null      # replaces the pipeline's own
  adapter: lora          # or dora; none trains the whole transformer
  rank: 32
  alpha: null            # null: the rank
  targets: null          # null: the linear layers of the main blocks
  half_precision_base: false
  quantize: none         # or int8, fp8, nf4, for the frozen base
  swap_blocks: 0         # how many of its blocks stay in the host's memory
  mu: null               # the shift of the training times; null: the family's, by the picture's size
  offset_noise: 0.0
  prior_loss_weight: 1.0

data:
  _target_: lightning_diffusion.recipes.flow_finetune.FlowFinetuneData
  caption_variants: 4  # encoded for each caption whose tags are shuffled or dropped
  prior_root: null
  class_prompt: null

optimizer:
  lr: 1.0e-2
schedule:
  shape: cosine
  warmup_steps: 50
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
