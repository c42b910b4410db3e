# @package _global_
# A second baseline for Fashion-MNIST: a plain DiT with EDM and AdamW, without masking or a decoder.
defaults:
  - maskdit_fashion

run_dir: runs/maskdit_fashion_dit

model:
  patch: 7
  use_decoder: false
  mask_ratio: 0.0
optimizer:
  lr: 2.0e-3
