# Turn raw files into a training set. Run it again to finish an interrupted one.
#
#   lightning-diffusion prepare recipe=maskdit source=photos out=latents data.resolution=256

recipe_name: null
source: ???
out: ???
model:
  autoencoder: null      # a diffusers hub id or folder; null: stabilityai/sd-vae-ft-mse
data:
  resolution: null       # in pixels; null: 256
  batch_size: null       # null: 16
  num_workers: null      # threads that read images; null: one per core, up to 16
  flip: null             # true adds every picture's mirror image
  conditional: null      # false ignores class folders
  skip_unreadable: null  # true lists unreadable images and goes on
trainer:
  accelerator: auto
