schema: 2
recipe: maskdit
experiment: null
run_dir: /example/maskdit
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
  warmup_steps: 2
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
  gradient_clip_val: null
fsdp:
  hybrid: true
  cpu_offload: false
model:
  _target_: lightning_diffusion.MaskDiTModule
  label_dropout: 0.1
  width: 16
  depth: 1
  heads: 2
  decoder_width: 8
  decoder_depth: 1
  decoder_heads: 2
  objective: flow
  prediction: clean
  channels: 3
  resolution: 4
  classes: 0
  network: null
  preset: tiny
  patch: 2
  use_decoder: true
  pad_cls_token: false
  direct_cls_token: false
  rms_norm: false
  swiglu: false
  rope: false
  qk_norm: false
  noise_mean: null
  noise_std: null
  mask_ratio: 0.5
  mask_ratio_min: 0.0
  mask_schedule: constant
  mask_steps: null
  mae_loss_coef: 0.1
  route_ratio: 0.0
  route_start: null
  route_end: null
  repa_weight: 0.0
  repa_teacher: facebook/dinov2-base
  repa_block: null
  repa_hidden: 2048
  repa_width: null
  internal_weight: 0.0
  internal_block: null
  label_init: 0.02
  autoencoder: null
  class_names: null
  latent_scale:
  - 0.18215
  latent_shift:
  - 0.0
data:
  _target_: lightning_diffusion.MaskDiTData
  batch_size: 2
  root: /example/photos
  val_size: 2
  num_workers: 0
  resolution: null
  conditional: true
  flip: false
  val_max: 2048
  skip_unreadable: false
  latent_channels: 4
  pictures: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.002
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
callbacks:
  ema:
    _target_: lightning_diffusion.callbacks.ema.EMA
    decay: 0.995
    warmup: true
    start_step: 0
  posthoc_ema:
    _target_: lightning_diffusion.callbacks.posthoc_ema.PostHocEMA
    every: 0
  validation:
    _target_: lightning_diffusion.callbacks.validation.Validation
    every: null
  previews:
    _target_: lightning_diffusion.callbacks.previews.Previews
    count: 16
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
    save_dir: maskdit
    name: tensorboard
    version: ''
    default_hp_metric: false
sample:
  steps: 2
  guidance: 1.0
required: []
published_batch_size: null
assumed:
  root: null
  data: null
  base: null
path_keys:
- pictures
- repa_teacher
- weak_model
text_keys:
- class_idx
free_text_keys: []
prepared_marker: dataset.json
derived:
  model.channels:
    value: 3
    was: null
  model.resolution:
    value: 4
    was: null
  model.classes:
    value: 0
    was: null
  model.patch:
    value: 2
    was: null
  model.mask_ratio:
    value: 0.5
    was: null
  model.class_names:
    value: null
  model.latent_scale:
    value:
    - 0.18215
  model.latent_shift:
    value:
    - 0.0
  logger.tensorboard.save_dir:
    value: maskdit
    was: ${run_dir}
  model.label_dropout:
    value: 0.1
    was: ${condition_dropout}
