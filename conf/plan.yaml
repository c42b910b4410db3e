# Say what a `train` command will need on a card, without running it.
#
#   lightning-diffusion plan experiment=sdxl_lora card=rtx3060
#   lightning-diffusion plan experiment=maskdit_imagenet256 trainer.devices=8 card=rtx4090 fit=true out=plan.json
#
# It takes all of train's keys (see `train --help`). Without data.root, an experiment is planned for its published data.

defaults:
  - train
  - _self_

card: null  # h100, a100, rtx4090, rtx3060, ..., or cpu; null: this machine's device
fit: false  # true finds the cheapest settings that fit and keep the global batch, and prints the command
out: null   # a JSON file; the plan is printed either way
