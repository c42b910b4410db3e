# callbacks.<name>=null removes one. `every: null` follows eval_every.
ema:
  _target_: lightning_diffusion.callbacks.ema.EMA
  decay: 0.9999
  warmup: true
  start_step: 0
posthoc_ema:
  _target_: lightning_diffusion.callbacks.posthoc_ema.PostHocEMA
  every: 0  # steps between the snapshots that ema_length= needs; 0 is off
validation:
  _target_: lightning_diffusion.callbacks.validation.Validation
  every: null
previews:
  _target_: lightning_diffusion.callbacks.previews.Previews
  every: null
  also_at: null  # one more step, for an early look
  count: 16
  batch_size: 16
fid:
  _target_: lightning_diffusion.callbacks.fid.FID
  every: 0
  seeds: 0-499
  reference: null
  batch_size: 64
  features: auto
  inception_weights: null
  dinov2_model: facebook/dinov2-small
  dinov2_size: 224
  max_reference: 50000
