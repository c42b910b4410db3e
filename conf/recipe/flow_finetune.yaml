# @package _global_
# It has only what differs from the classes' own defaults. `train recipe=flow_finetune --help` lists every key.
recipe: flow_finetune
path_keys: [base_pipeline, mask_root, pretrained, prior_root, reference_root, text_encoder, training_adapter]
text_keys: [trigger, keep_tokens_separator, default_caption, caption_column, image_column, class_prompt, class_word]
eval_every: 500
save_every: 500
condition_dropout: 0.1

model:
  _target_: lightning_diffusion.FlowFinetuneModule

data:
  _target_: lightning_diffusion.FlowFinetuneData
  caption_dropout: ${condition_dropout}

optimizer:
  lr: 1.0e-2
schedule:
  shape: cosine
  warmup_steps: 50
trainer:
  max_steps: 2000
  gradient_clip_val: 1.0
callbacks:
  ema:
    decay: 0.99
