# @package _global_
# Our quickest way to good Fashion-MNIST samples: a small U-Net with flow matching and Muon. See docs/fast-training.md.
defaults:
  - override /recipe: maskdit
  - override /optimizer: muon

run_dir: runs/maskdit_fashion_fast
eval_every: 0
save_every: 2000

assumed:
  root: /usr/share/datasets/fashion-mnist
  data: {shape: [1, 28, 28], classes: 10}
model:
  network:
    _target_: lightning_diffusion.recipes.maskdit.ConvNet
    widths: [32, 64]
    depths: [1, 1]
    patch: 2
  objective: flow
  noise_mean: 0.3
  noise_std: 1.1
data:
  root: /usr/share/datasets/fashion-mnist  # where Debian's dataset-fashion-mnist puts it
  batch_size: 32
optimizer:
  lr: 1.0e-2
  momentum: 0.9
  ns_steps: 3
  betas: [0.9, 0.99]
schedule:
  shape: linear  # over trainer.max_time, however fast the machine is
  warmup_steps: 20
  final_factor: 0.1
trainer:
  max_steps: -1
  max_time: "00:00:01:00"
callbacks:
  ema:
    decay: 0.9999
