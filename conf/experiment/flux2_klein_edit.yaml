# @package _global_
# An editing LoRA for FLUX.2 klein 4B. `data.root` has the results and instructions, and `data.reference_root` the sources.
defaults:
  - flux2_klein_lora

run_dir: runs/flux2_klein_edit

assumed:
  data:
    references: 1
