# The config groups of `train`. Its keys, with their defaults, are in lightning_diffusion/config/schema.py.
defaults:
  - train_keys
  - _self_
  - optimizer: adamw
  - callbacks: default
  - logger: tensorboard
  - recipe: null
  - experiment: null

hydra:  # Either stands in for run_dir.
  run: {dir: ""}
  sweep: {dir: ""}
