# @package _global_
# For SDXL, with the frozen UNet in 16 bits and its activations recomputed.
activation_checkpointing: true

model:
  half_precision_base: true

data:
  batch_size: 1

callbacks:
  previews:
    batch_size: 1

sample:
  guidance: 5.0
