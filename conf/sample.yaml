# Generate samples from a trained model.
#
#   lightning-diffusion sample checkpoint=runs/maskdit out=samples seeds=0-63 class_idx=3
#   lightning-diffusion sample checkpoint=runs/sd_finetune "prompt=the digit seven" seeds=0-15
#   lightning-diffusion sample "checkpoint=runs/lora/checkpoints/step-*" lora_scale=0.7,1 prompts=prompts.txt
#   lightning-diffusion sample checkpoint=runs/ultratex mesh=chair.glb reference=photo.png
#   lightning-diffusion sample checkpoint=runs/osufusion audio=song.mp3 stars=5 seeds=0-2
#
# MaskDiT also takes discretization, schedule, scaling, churn, churn_min, churn_max, churn_noise, mu, rng,
# internal_guidance, autoguidance and weak_model.
# The text-to-image recipes also take width, height, and spacing or mu.
# UltraTex also takes assets, mu, degrade, texture_size, unwrap, drop_background, cache_prefix and cached_attention.
# OsuFusion also takes cs, ar, od, hp, stars, bpm, timing, snap, artist, title, version, spacing, mu and window.

checkpoint: ???      # a run folder, a .ckpt file or an exported .safetensors; several, or a * pattern, to compare
out: samples         # a folder, or for pictures an .npz file: a sample batch for ADM's evaluator
seeds: null          # 7, 0-63 or 1,5,10-12, for one sample each; null: 0-63 for pictures; 0 in a comparison, and otherwise
steps: null          # null: as the run was configured
solver: null         # euler or dpmpp_2m; by objective also heun, midpoint or ddim
guidance: null       # the scale of classifier-free guidance; 1 is none
guidance_rescale: null
guidance_interval: null  # [low,high], from 0 (clean) to 1 (pure noise)
prompt: null         # text-to-image; null cycles through the run's preview prompts
prompts: null        # a text file, each line of which is drawn at every seed; or a list, one for each seed in turn
negative_prompt: null
lora_scale: null     # the adapter's strength; several, as in 0.5,1, to compare
class_idx: null      # a number, a class name or `all`; null draws one from each seed
mesh: null           # ultratex: a .glb, .gltf or .obj file
reference: null      # ultratex: a picture of how it should look
audio: null          # osufusion: an MP3, Ogg or WAV file
decode: true         # false writes .npy arrays in the scale that the model trains on
batch_size: null     # pictures or osufusion's windows per device; null: up to 64 pictures. ultratex paints one seed at a time.
subdirs: false       # a folder per 1,000 seeds
weights: ema         # or model
ema_length: null     # 0.01 to 0.28 of a run trained with callbacks.posthoc_ema.every
trust: []            # modules of other projects that the checkpoint may import
model:
  pretrained: null   # another base for an adapter, such as a distilled one
  autoencoder: null  # replaces the stored hub id or folder
  decoder: null      # ultratex: a run or export of the decoder stage
trainer:
  accelerator: auto
  devices: 1         # each takes a share of the seeds
  precision: auto    # 16 bits on a GPU, else 32
