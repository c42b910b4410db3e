# @package _global_
# MaskDiT's own method on Fashion-MNIST, tuned for 10 minutes on a CPU. docs/fast-training.md compares it with ours.
defaults:
  - override /recipe: maskdit

run_dir: runs/maskdit_fashion
eval_every: 0
save_every: 2000

assumed:
  root: /usr/share/datasets/fashion-mnist
  data: {shape: [1, 28, 28], classes: 10}

model:
  patch: 4
  width: 128
  depth: 6
  heads: 4
  decoder_width: 64
  decoder_depth: 2
  decoder_heads: 2
  mask_ratio: 0.5
data:
  root: /usr/share/datasets/fashion-mnist  # where Debian's dataset-fashion-mnist puts it
  batch_size: 64
optimizer:
  lr: 4.0e-3
schedule:
  warmup_steps: 100
trainer:
  max_steps: -1
  max_time: "00:00:10:00"
callbacks:
  ema:
    decay: 0.9999  # Its warm-up keeps the average at a fixed share of the run, however long that is.
