# @package _global_
# For a latent UNet on the user's own pictures.
model:
  autoencoder: stabilityai/sd-vae-ft-mse
  text_encoder: google/flan-t5-base
