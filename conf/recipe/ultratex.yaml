# @package _global_
defaults:
  - _self_
  - /stage: transformer  # or decoder

recipe: ultratex
path_keys: [assets, decoder, foreground_ratios, manifest, mesh, pretrained, text_cache, val_manifest]
prepared_marker: ultratex.json
eval_every: 500
save_every: 500

model:
  backbone: qwen21       # or krea2, flux2
  pretrained: miniature  # or a hub id or diffusers folder
  autoencoder: null      # replaces the pipeline's own

data:
  _target_: lightning_diffusion.recipes.ultratex.UltraTexData
  root: null               # a folder of assets, or a manifest; null: generated shapes
  manifest: null           # null: train.json in the folder, or else all of its subfolders
  val_manifest: null       # null: eval.json in the folder
  foreground_ratios: null  # null: foreground_ratios.json, or else measured
  val_size: null           # a count or fraction; null: 32, or a fifth if that is less
  val_max: null            # caps a fraction, and the part of a validation manifest that is used
  batch_size: 4
  num_workers: 0
  resolution: 64           # of one view
  target: albedo           # or roughness_metallic
  degrade: false
  length_aware: true
  cache_latents: true
  check_pictures: true     # false checks only that the files exist
  skip_unreadable: false

trainer:
  gradient_clip_val: 1.0
callbacks:
  previews:
    count: 4
