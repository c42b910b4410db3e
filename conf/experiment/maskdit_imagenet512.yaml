# @package _global_
# MaskDiT's ImageNet 512 training: 32 examples on each of 32 GPUs.
defaults:
  - maskdit_imagenet256

run_dir: runs/maskdit_imagenet512
log_every: 100
save_every: 25000

assumed:
  data: {shape: [8, 64, 64]}

model:
  resolution: 64
data:
  batch_size: 32
callbacks:
  fid:
    seeds: 100000-104999
