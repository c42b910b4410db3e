# @package _global_
# For the commands and runs that need a transformer.
defaults:
  - maskdit_fashion_flow

run_dir: runs/maskdit_fashion_fast
