# @package _global_
# UltraTex's foreground-aware decoder. For another backbone, set model.backbone and model.pretrained.
defaults:
  - /shared/ultratex_published
  - override /recipe: ultratex
  - override /stage: decoder

save_every: 500
eval_every: 500

model:
  pretrained: Qwen/Qwen-Image-2.1
trainer:
  max_steps: 3000
