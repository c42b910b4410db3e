# @package _global_
# For an OsuFusion network of a real size: the training settings of fauzanardh/OsuFusion.
compile: auto
save_every: 1000
eval_every: 1000

data:
  batch_size: 4
  num_workers: 2
  frames: 4096

optimizer:
  lr: 1.0e-5
  betas: [0.9, 0.999]
  weight_decay: 0.01

schedule:
  warmup_steps: 1000
  total_steps: 1000000

trainer:
  max_steps: 1000000
