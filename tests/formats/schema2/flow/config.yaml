schema: 2
recipe: flow_finetune
experiment: null
run_dir: /example/flow
seed: 0
init_from: null
init_optimizer: false
condition_dropout: 0.1
save_every: 500
keep_checkpoints: 3
sharded_checkpoints: false
save_in_background: true
keep_best: 0
monitor: null
monitor_mode: auto
log_every: 1
eval_every: 0
allow_changes: []
trust: []
compile: false
activation_checkpointing: false
fp16_loss_scale: 65536.0
tf32: true
stall_timeout: 600.0
requeue: true
schedule:
  shape: constant
  warmup_steps: 0
  total_steps: null
  final_factor: 0.0
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: auto
  strategy: auto
  precision: auto
  max_steps: 2
  max_epochs: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
fsdp:
  hybrid: true
  cpu_offload: false
model:
  _target_: lightning_diffusion.FlowFinetuneModule
  rank: 1
  targets:
  - to_k
  pretrained: miniature
  family: flux2
  base_pipeline: null
  distilled: null
  autoencoder: null
  adapter: lora
  alpha: 1.0
  half_precision_base: false
  quantize: none
  swap_blocks: 0
  mu: null
  offset_noise: 0.0
  prior_loss_weight: 1.0
  resolution: 64
data:
  _target_: lightning_diffusion.FlowFinetuneData
  caption_dropout: 0.1
  batch_size: 2
  root: /example/photos
  default_caption: a photo
  resolution:
  - 32
  - 64
  val_size: 2
  num_workers: 0
  buckets: false
  bucket_step: null
  bucket_min: null
  bucket_max: null
  bucket_no_upscale: false
  interpolation: lanczos
  flip: false
  random_crop: false
  shuffle_tags: false
  keep_tokens: 0
  tag_dropout: 0.0
  caption_column: null
  image_column: image
  caption_lines: first
  encoding: null
  skip_unreadable: false
  skip_uncaptioned: false
  cache_latents: null
  cache_text: null
  val_max: 256
  masked_loss: false
  mask_root: null
  overrides: []
  caption_variants: 4
  prior_root: null
  class_prompt: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
callbacks:
  ema: null
  posthoc_ema:
    _target_: lightning_diffusion.callbacks.posthoc_ema.PostHocEMA
    every: 0
  validation:
    _target_: lightning_diffusion.callbacks.validation.Validation
    every: null
  previews:
    _target_: lightning_diffusion.callbacks.previews.Previews
    count: 2
    batch_size: 16
    every: null
    also_at: null
  fid:
    _target_: lightning_diffusion.callbacks.fid.FID
    every: 0
    seeds: 0-499
    reference: null
    batch_size: 64
logger:
  tensorboard:
    _target_: lightning.pytorch.loggers.TensorBoardLogger
    save_dir: flow
    name: tensorboard
    version: ''
    default_hp_metric: false
sample:
  steps: 2
  prompts:
  - a photo
required: []
published_batch_size: null
assumed:
  root: null
  data: null
  base: null
path_keys:
- base_pipeline
- mask_root
- pretrained
- prior_root
text_keys:
- default_caption
- caption_column
- image_column
- class_prompt
free_text_keys: []
prepared_marker: null
derived:
  model.family:
    value: flux2
    was: null
  model.alpha:
    value: 1.0
    was: null
  model.resolution:
    value: 64
  sample.prompts:
    value:
    - a photo
  logger.tensorboard.save_dir:
    value: flow
    was: ${run_dir}
  data.caption_dropout:
    value: 0.1
    was: ${condition_dropout}
