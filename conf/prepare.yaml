# Turn raw files into a training set. Run it again to finish an interrupted one.
#
#   lightning-diffusion prepare recipe=maskdit source=photos out=latents data.resolution=256
#   lightning-diffusion prepare recipe=latent_unet source=captioned out=encoded data.resolution=256
#   lightning-diffusion prepare recipe=ultratex source=meshes out=assets data.resolution=512
#   lightning-diffusion prepare recipe=osufusion source=Songs out=maps
#
# For latent_unet, the data.* keys that choose and frame examples in `train` apply here too.

recipe_name: null
source: ???
out: ???
model:
  autoencoder: null      # a diffusers hub id or folder; null: stabilityai/sd-vae-ft-mse
  text_encoder: null     # latent_unet: a transformers hub id or folder; null: google/flan-t5-base
  backbone: null         # ultratex, for the text cache; null: qwen21
  pretrained: null       # likewise; null: miniature
data:
  resolution: null       # in pixels; null: 256, or 512 for ultratex
  batch_size: null       # maskdit; null: 16
  num_workers: null      # threads that read files; null: one per core, up to 16
  flip: null             # true adds every picture's mirror image
  conditional: null      # maskdit: false ignores class folders
  skip_unreadable: null  # true lists unreadable files and goes on; null: only for osufusion
trainer:
  accelerator: auto
