# @package _global_
# A LoRA for SDXL, with the frozen UNet in 16 bits and its activations recomputed.
defaults:
  - sd15_lora

run_dir: runs/sdxl_lora
activation_checkpointing: true

model:
  pretrained: stabilityai/stable-diffusion-xl-base-1.0
  half_precision_base: true
data:
  batch_size: 1
callbacks:
  previews:
    batch_size: 1
sample:
  guidance: 5.0
