# @package _global_
# What LoRAs for real text-to-image models have in common.
compile: auto
keep_checkpoints: null  # They are small, and `sample` compares them.
condition_dropout: 0.0  # The base already knows the empty prompt.

model:
  adapter: lora

data:
  num_workers: 2
  buckets: true

optimizer:
  lr: 1.0e-4

trainer:
  max_steps: 2000

callbacks:
  ema: null
  previews:
    at_start: true
