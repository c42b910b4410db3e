# @package _global_
# The unmasked stage that follows maskdit_imagenet512: 16 examples on each of 32 GPUs.
defaults:
  - maskdit_imagenet512

run_dir: runs/maskdit_imagenet512_finetune
required: [data.root, init_from]
published_batch_size: 512
save_every: 10000

model:
  mask_ratio: 0.0
data:
  batch_size: 16
optimizer:
  lr: 5.0e-5
trainer:
  precision: 32-true
  max_steps: 50000
