# @package _global_
# The original's fine-tuning: DoRA on a trained model, whose architecture it follows.
defaults:
  - osufusion_original

run_dir: runs/osufusion_dora
required: [data.root, model.pretrained]

assumed:
  base: {pretrained: <assumed>, width: 512, depth: 3, heads: 16, head_width: 64, attention_from: 0, objective: diffusion}

model:
  width: null
  depth: null
  heads: null
  head_width: null
  attention_from: null
  objective: null
  audio_skips: null
  pulses: null
  adapter: dora
