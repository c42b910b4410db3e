# @package _global_
# An editing LoRA for Qwen-Image 2.1, at half a megapixel. The references pass through the transformer too.
defaults:
  - flux2_klein_edit

run_dir: runs/qwen21_edit

model:
  pretrained: Qwen/Qwen-Image-2.1

data:
  resolution: 704
