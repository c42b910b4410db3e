# Turn raw files into a training set. Run it again to finish an interrupted one.
#
#   lightning-diffusion prepare recipe=maskdit source=photos out=latents data.resolution=256
#   lightning-diffusion prepare recipe=latent_unet source=captioned out=encoded data.resolution=256
#
# For latent_unet, the data.* keys that choose and frame examples in `train` apply here too.

recipe_name: null
source: ???
out: ???
model:
  autoencoder: null      # a diffusers hub id or folder; null: stabilityai/sd-vae-ft-mse
  text_encoder: null     # latent_unet: a transformers hub id or folder; null: google/flan-t5-base
data:
  resolution: null       # in pixels; null: 256
  batch_size: null       # maskdit; null: 16
  num_workers: null      # maskdit: threads that read images; null: one per core, up to 16
  flip: null             # true adds every picture's mirror image
  conditional: null      # maskdit: false ignores class folders
  skip_unreadable: null  # true lists unreadable images and goes on
trainer:
  accelerator: auto
