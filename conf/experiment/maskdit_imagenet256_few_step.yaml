# @package _global_
# Post-trains a full-size flow model to sample in two steps: 2 classes on each of 8 GPUs. NOT YET RUN AT THIS SCALE.
defaults:
  - override /recipe: maskdit

run_dir: runs/maskdit_imagenet256_few_step
required: [data.root, init_from]
save_every: 1000
eval_every: 1000

assumed:
  data: {shape: [8, 32, 32], classes: 1000, latents: true}
model:  # The network is that of init_from. `plan` assumes this one without it.
  preset: DiT-XL/2
  use_decoder: false
  objective: flow
  few_steps: 2
  few_step_features: microsoft/resnet-50
data:
  batch_size: 1
  group_size: 64
  num_workers: 4
  val_size: 0
activation_checkpointing: true
optimizer:
  lr: 1.0e-5
  betas: [0.9, 0.95]
schedule:
  warmup_steps: 125
trainer:
  devices: auto
  accumulate_grad_batches: 2
  max_steps: 25000
  gradient_clip_val: 1.0
  limit_val_batches: 16
callbacks:
  ema:
    decay: 0.999
sample:
  steps: ${model.few_steps}
  solver: euler
