# @package _global_
# For a real unconditional DDPM.
keep_checkpoints: null  # A LoRA's are small, and `sample` compares them.
save_every: 100
eval_every: 100

model:
  adapter: lora

data:
  batch_size: 8

optimizer:
  lr: 1.0e-3

schedule:
  shape: constant
  warmup_steps: 10

trainer:
  max_steps: 400

callbacks:
  ema: null
  previews:
    at_start: true

sample:
  steps: 25
