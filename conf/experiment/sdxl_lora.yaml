# @package _global_
# A LoRA for SDXL, with the frozen UNet in 16 bits and its activations recomputed.
defaults:
  - sd15_lora
  - /defaults/sdxl

run_dir: runs/sdxl_lora

model:
  pretrained: stabilityai/stable-diffusion-xl-base-1.0
