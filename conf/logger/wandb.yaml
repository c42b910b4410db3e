wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  save_dir: ${run_dir}
  project: lightning_diffusion
  name: null
  offline: false
  id: null  # null: the run folder's own id, so that a resumed run continues its charts
