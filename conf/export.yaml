# Write a model's weights for other tools.
#
#   lightning-diffusion export checkpoint=runs/maskdit format=safetensors out=maskdit.safetensors

checkpoint: ???      # a run folder or a .ckpt file
out: ???
format: safetensors  # MaskDiT also has `original`, the .pt layout of the original project
weights: ema         # or model
overwrite: false
model: {}            # replaces stored settings, as in model.autoencoder=...
