# @package _global_
# A LoRA for Krea 2 Turbo, under a training adapter that keeps its distillation.
defaults:
  - krea2_lora

run_dir: runs/krea2_turbo_lora

model:
  pretrained: krea/Krea-2-Turbo
  training_adapter: ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors
