# callbacks.<name>=null removes one. Their keys are their classes' arguments.
ema:
  _target_: lightning_diffusion.callbacks.ema.EMA
posthoc_ema:
  _target_: lightning_diffusion.callbacks.posthoc_ema.PostHocEMA
validation:
  _target_: lightning_diffusion.callbacks.validation.Validation
previews:
  _target_: lightning_diffusion.callbacks.previews.Previews
fid:
  _target_: lightning_diffusion.callbacks.fid.FID
  every: 0
