# @package _global_
# An editing LoRA for Qwen-Image 2.1, at half a megapixel, since the references pass through the transformer too.
defaults:
  - qwen21_lora

run_dir: runs/qwen21_edit

assumed:
  data:
    references: 1

data:
  resolution: 704
