# @package _global_
# A LoRA for Qwen-Image 2.1, at 1,024 px on aspect buckets.
defaults:
  - flux2_klein_lora

run_dir: runs/qwen21_lora

model:
  pretrained: Qwen/Qwen-Image-2.1
  # Without it, this model's LoRAs are reported to collapse while their loss keeps falling.
  training_adapter: ShootTheSound/Fizgig-Qwen-Image-2.1-Training-Adapter/fizgig_qwen_image_2.1_training_adapter_v2.safetensors
