# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=ddpm_finetune --help` lists every key.
recipe: ddpm_finetune
path_keys: [pretrained]
eval_every: 500
save_every: 500

model:
  _target_: lightning_diffusion.DDPMFinetuneModule

data:
  _target_: lightning_diffusion.DDPMFinetuneData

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
