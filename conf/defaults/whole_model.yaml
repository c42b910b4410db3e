# @package _global_
# For a real base with model.adapter=none, which a LoRA's learning rate would ruin.
keep_checkpoints: 3
activation_checkpointing: true

optimizer:
  lr: 1.0e-5
