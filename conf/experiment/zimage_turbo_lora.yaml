# @package _global_
# A LoRA for Z-Image Turbo, under a training adapter that keeps its distillation.
defaults:
  - flux2_klein_lora

run_dir: runs/zimage_turbo_lora

model:
  pretrained: Tongyi-MAI/Z-Image-Turbo
  training_adapter: ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors
