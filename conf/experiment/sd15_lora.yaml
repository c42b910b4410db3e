# @package _global_
# A LoRA for Stable Diffusion 1.5, on aspect buckets.
defaults:
  - /defaults/lora
  - /defaults/sd
  - override /recipe: sd_finetune

run_dir: runs/sd15_lora
required: [data.root]

assumed:
  data: {}

model:
  pretrained: stable-diffusion-v1-5/stable-diffusion-v1-5
