# Write a model's weights for other tools.
#
#   lightning-diffusion export checkpoint=runs/maskdit format=safetensors out=maskdit.safetensors
#
# Besides safetensors, the formats are:
#   maskdit        diffusers, original
#   latent_unet    diffusers
#   sd_finetune    comfyui, diffusers, diffusers_lora, kohya, single_file
#   flow_finetune  comfyui, diffusers, diffusers_lora
#   ultratex       diffusers_lora, original
#   osufusion      merged, peft

checkpoint: ???      # a run folder or a .ckpt file
out: ???
format: safetensors
weights: ema         # or model
ema_length: null     # 0.01 to 0.28 of a run trained with callbacks.posthoc_ema.every
trust: []            # modules of other projects that the checkpoint may import
dtype: null          # fine-tuning recipes: fp16, bf16 or fp32; null: as the weights are
metadata: true       # fine-tuning recipes: false leaves out the base's hub id, the resolution and the step
captions: false      # true adds the preview prompts and the captions' tags
overwrite: false
model: {}            # replaces stored settings, as in model.autoencoder=...
