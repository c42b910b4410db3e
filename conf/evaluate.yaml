# Score a model's samples, or a folder of pictures, against real ones.
#
#   lightning-diffusion evaluate checkpoint=runs/maskdit out=score.json
#   lightning-diffusion evaluate images=samples reference=VIRTUAL_imagenet256_labeled.npz
#   lightning-diffusion evaluate -m checkpoint=runs/maskdit guidance=1,1.5,2 out=guidance.json
#
# With checkpoint=, the recipe's sampling keys apply too (see `sample --help`).
# ultratex is scored by foreground PSNR and osufusion by onset F1, on their held-out data or on reference=.

checkpoint: null          # a model to sample from, or
images: null              # a folder of pictures, or an .npz sample batch
reference: null           # a dataset, or .npz statistics or pictures; null: the checkpoint's training data
out: null                 # a JSON file; the result is printed either way. -m adds a table and a plot beside it.
seeds: null               # null: 0-499 for pictures (published figures use 50,000), else 0
steps: null
guidance: null
features: auto            # inception (fid, sfid, ...) or dinov2 (fd_dinov2, ...); auto: Inception if it can be had
inception_weights: null   # a local copy of weights-inception-2015-12-05-6726825d.pth
dinov2_model: facebook/dinov2-small
dinov2_size: 224
max_reference: 50000      # a fixed random subset of larger datasets; null uses all
save_statistics: null     # writes the reference's statistics to this .npz
batch_size: null          # of pictures, as in `sample`
weights: ema              # or model
ema_length: null          # 0.01 to 0.28 of a run trained with callbacks.posthoc_ema.every
trust: []                 # modules of other projects that the checkpoint may import
model:
  autoencoder: null       # replaces the stored hub id or folder
data:
  resolution: null        # crops images= and reference=; null: the pictures' common size, else 256
  skip_unreadable: false
trainer:
  accelerator: auto
  devices: 1              # each takes a share of the pictures
  precision: auto         # of sampling; features are always computed in 32 bits
