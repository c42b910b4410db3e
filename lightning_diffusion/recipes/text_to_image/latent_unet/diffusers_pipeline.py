"""Sampling from a latent UNet with any text encoder and autoencoder. An export carries this file as `pipeline.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg
from diffusers.utils.torch_utils import randn_tensor


class LatentUNetPipeline(DiffusionPipeline):
    model_cpu_offload_seq = "text_encoder->unet->vae"

    def __init__(
        self,
        unet: Any,
        scheduler: Any,
        vae: Any,
        text_encoder: Any,
        tokenizer: Any,
        max_tokens: int = 77,
        mask_padding: bool = True,
        factor: int = 8,
        latent_scale: Any = (1.0,),
        latent_shift: Any = (0.0,),
    ) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler, vae=vae, text_encoder=text_encoder, tokenizer=tokenizer)
        self.register_to_config(max_tokens=max_tokens, mask_padding=mask_padding, factor=factor)
        self.register_to_config(latent_scale=latent_scale, latent_shift=latent_shift)

    def encode_prompts(self, prompts: list[str]) -> torch.Tensor:
        options = {"padding": "max_length", "max_length": self.config.max_tokens, "truncation": True}
        tokens = self.tokenizer(prompts, **options, return_tensors="pt").to(self._execution_device)
        if not self.config.mask_padding:
            return self.text_encoder(tokens.input_ids).last_hidden_state
        hidden = self.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask).last_hidden_state
        return hidden * tokens.attention_mask[..., None]

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str],
        negative_prompt: str = "",
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int = 50,
        guidance_scale: float = 7.5,
        guidance_rescale: float = 0.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
    ) -> Any:
        """Generates one image for each prompt. `output_type` is pil, np, pt or latent."""
        prompts, copies = [prompt] if isinstance(prompt, str) else list(prompt), 1 + (guidance_scale != 1)
        unet, scheduler, device = self.unet, self.scheduler, self._execution_device
        hidden = self.encode_prompts(prompts + [negative_prompt] * len(prompts) * (copies - 1)).to(unet.dtype)
        sides = [side // self.config.factor if side else unet.config.sample_size for side in (height, width)]
        scheduler.set_timesteps(num_inference_steps, device=device)
        latents = randn_tensor((len(prompts), unet.config.in_channels, *sides), generator, device, unet.dtype)
        latents = latents * scheduler.init_noise_sigma
        for timestep in self.progress_bar(scheduler.timesteps):
            output = unet(scheduler.scale_model_input(torch.cat([latents] * copies), timestep), timestep, hidden).sample
            if copies > 1:
                wanted, free = output.chunk(2)
                output = rescale_noise_cfg(free.lerp(wanted, guidance_scale), wanted, guidance_rescale)
            latents = scheduler.step(output, timestep, latents).prev_sample
        if output_type == "latent":
            return ImagePipelineOutput(latents)

        scale, shift = (latents.new_tensor(self.config[f"latent_{key}"]).view(-1, 1, 1) for key in ("scale", "shift"))
        decoded = self.vae.decode((latents / scale + shift).to(self.vae.dtype), return_dict=False)[0]
        self.maybe_free_model_hooks()
        images = (decoded.float() / 2 + 0.5).clamp(0, 1)
        array = images.permute(0, 2, 3, 1).cpu().numpy()
        return ImagePipelineOutput(
            self.numpy_to_pil(array) if output_type == "pil" else {"np": array, "pt": images}[output_type]
        )
