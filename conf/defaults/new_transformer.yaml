# @package _global_
# For model.from_scratch.
condition_dropout: 0.1

model:
  adapter: none
  training_adapter: null

optimizer:
  lr: 2.0e-3
