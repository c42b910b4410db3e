# @package _global_
# The original's fine-tuning: DoRA on a trained model, whose architecture it follows.
defaults:
  - osufusion_original

run_dir: runs/osufusion_dora
required: [data.root, model.pretrained]

model:
  width: null
  depth: null
  heads: null
  head_width: null
  attention_from: null
  objective: null
  adapter: dora
