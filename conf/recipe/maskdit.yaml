# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=maskdit --help` lists every key.
recipe: maskdit
path_keys: [few_step_features, pictures, repa_teacher, weak_model]
text_keys: [class_idx]
prepared_marker: dataset.json
eval_every: 500
save_every: 500
condition_dropout: 0.1

model:
  _target_: lightning_diffusion.MaskDiTModule
  label_dropout: ${condition_dropout}

data:
  _target_: lightning_diffusion.MaskDiTData

optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
callbacks:
  ema:
    decay: 0.995
sample:
  steps: 18
  guidance: 1.0
