# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=sd_finetune --help` lists every key.
recipe: sd_finetune
path_keys: [mask_root, pretrained, prior_root, single_file_config]
text_keys: [trigger, keep_tokens_separator, default_caption, caption_column, image_column, class_prompt, class_word]
eval_every: 500
save_every: 500
condition_dropout: 0.1

model:
  _target_: lightning_diffusion.SDFinetuneModule
  adapter: none

data:
  _target_: lightning_diffusion.SDFinetuneData
  caption_dropout: ${condition_dropout}

optimizer:
  lr: 2.0e-3
schedule:
  warmup_steps: 50
trainer:
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
sample:
  steps: 20
  guidance: 3.0
