# @package _global_
# Post-trains a small flow model, such as maskdit_fashion_fast's, to sample in two steps. See docs/few-step.md.
defaults:
  - override /recipe: maskdit

run_dir: runs/maskdit_fashion_few_step
required: [init_from]
eval_every: 0

assumed:
  root: /usr/share/datasets/fashion-mnist
  data: {shape: [1, 28, 28], classes: 10}
model:  # The network is that of init_from.
  objective: flow
  few_steps: 2
data:
  root: /usr/share/datasets/fashion-mnist  # where Debian's dataset-fashion-mnist puts it
  batch_size: 2
  group_size: 32
optimizer:
  lr: 2.0e-3
  betas: [0.9, 0.95]
schedule:
  shape: linear  # over trainer.max_time, however fast the machine is
  warmup_steps: 20
  final_factor: 0.1
trainer:
  max_steps: -1
  max_time: "00:00:03:00"
  gradient_clip_val: 1.0
  limit_val_batches: 16
callbacks:
  ema:
    decay: 0.9999
sample:
  steps: ${model.few_steps}
  solver: euler
