# Convert an original project's checkpoint.
#
#   lightning-diffusion import recipe=maskdit source=2000000.pt out=maskdit.ckpt

recipe_name: null
source: ???
out: ???               # a .ckpt file, or a run folder that `train` can resume
overwrite: false       # for a .ckpt file
model:                 # what the weights cannot tell; any other model.* key works too
  heads: null          # needed unless the model has a published size
  decoder_heads: null
