# @package _global_
# A LoRA for the DDPM paper's CIFAR-10 model, at 32 px. It trains on a CPU in minutes.
defaults:
  - /defaults/ddpm
  - override /recipe: ddpm_finetune

run_dir: runs/ddpm_cifar10_lora
required: [data.root]

assumed:
  data: {}

model:
  pretrained: google/ddpm-cifar10-32
