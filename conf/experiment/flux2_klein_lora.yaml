# @package _global_
# A LoRA for FLUX.2 klein 4B, at 1,024 px on aspect buckets. `plan fit=true` finds the settings for a smaller card.
defaults:
  - /defaults/lora
  - /defaults/flow
  - override /recipe: flow_finetune

run_dir: runs/flux2_klein_lora
required: [data.root]

assumed:
  data: {}

model:
  pretrained: black-forest-labs/FLUX.2-klein-base-4B
