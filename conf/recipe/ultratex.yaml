# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=ultratex --help` lists every key.
defaults:
  - _self_
  - /stage: transformer  # or decoder

recipe: ultratex
path_keys: [assets, decoder, foreground_ratios, manifest, mesh, pretrained, text_cache, val_manifest]
prepared_marker: ultratex.json
eval_every: 500
save_every: 500

data:
  _target_: lightning_diffusion.UltraTexData
  batch_size: 4

trainer:
  gradient_clip_val: 1.0
callbacks:
  previews:
    count: 4
