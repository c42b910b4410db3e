# @package _global_
# UltraTex's LoRA for FLUX.2 Klein, at 2,048 px.
defaults:
  - ultratex_qwen21

run_dir: runs/ultratex_flux2

model:
  backbone: flux2
  pretrained: black-forest-labs/FLUX.2-klein-base-9B
data:
  degrade: true
sample:
  guidance: 4.0  # It costs nothing while the prompt is empty.
