# @package _global_
# The unmasked stage that follows maskdit_imagenet256: 64 examples on each of 8 GPUs.
defaults:
  - maskdit_imagenet256

run_dir: runs/maskdit_imagenet256_finetune
required: [data.root, init_from]
published_batch_size: 512
save_every: 12500

model:
  mask_ratio: 0.0
data:
  batch_size: 64
optimizer:
  lr: 5.0e-5
trainer:
  precision: 32-true
  max_steps: 100000
