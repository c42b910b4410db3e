"""Sampling from a class-conditional MaskDiT with diffusers alone. An export carries this file as `pipeline.py`."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor


class MaskDiTPipeline(DiffusionPipeline):
    _optional_components = ["vae"]  # noqa: RUF012
    model_cpu_offload_seq = "transformer->vae"

    def __init__(
        self,
        transformer: Any,
        scheduler: Any,
        vae: Any = None,
        objective: str = "edm",
        class_names: Any = (),  # diffusers warns of generic annotations here.
        latent_scale: Any = (1.0,),
        latent_shift: Any = (0.0,),
        prediction: str = "velocity",
        few_steps: int = 0,
    ) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, scheduler=scheduler, vae=vae)
        self.register_to_config(objective=objective, prediction=prediction, class_names=class_names)
        self.register_to_config(latent_scale=latent_scale, latent_shift=latent_shift, few_steps=few_steps)

    @torch.no_grad()
    def __call__(
        self,
        class_labels: Sequence[int | str] = (-1,),
        num_inference_steps: int | None = None,
        guidance_scale: float = 1.0,
        internal_guidance: float = 1.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        output_type: str = "pil",
    ) -> Any:
        """Generates an image per label: a class's number or name, or −1. `output_type` is pil, np, pt or latent."""
        shape, device, scheduler = self.transformer.config.architecture, self._execution_device, self.scheduler
        numbers = [self.config.class_names.index(label) if isinstance(label, str) else label for label in class_labels]
        if not all(-1 <= number < shape["classes"] for number in numbers):
            raise ValueError(f"The labels must lie from -1 to {shape['classes'] - 1}.")
        few_steps = self.config.few_steps
        num_inference_steps = num_inference_steps or few_steps or 35
        if few_steps and (
            (num_inference_steps, guidance_scale) != (few_steps, 1) or (shape["classes"] and -1 in numbers)
        ):
            raise ValueError(f"This model was trained for {few_steps} steps, with a class and without guidance.")
        copies, flow = 1 + (guidance_scale != 1), self.config.objective == "flow"
        labels = torch.tensor(numbers + [-1] * len(numbers) if copies > 1 else numbers, device=device)
        if flow:
            sigmas = [1 - step / num_inference_steps for step in range(num_inference_steps)]
            scheduler.set_timesteps(sigmas=sigmas, device=device)
        else:
            scheduler.set_timesteps(num_inference_steps, device=device)

        size = (len(numbers), shape["channels"], shape["resolution"], shape["resolution"])
        x = randn_tensor(size, generator, device, torch.float32) * float(scheduler.sigmas[0])
        for timestep in self.progress_bar(scheduler.timesteps):
            scaled = x if flow else scheduler.scale_model_input(x, timestep)
            time = timestep / scheduler.config.num_train_timesteps if flow else timestep
            with torch.autocast(device.type, self.transformer.dtype, self.transformer.dtype != torch.float32):
                output = self.transformer(
                    torch.cat([scaled] * copies), time.expand(len(labels)), labels, internal_guidance
                )
            if copies > 1:
                output = output[len(x) :].lerp(output[: len(x)], guidance_scale)
            if self.config.prediction == "clean":
                output = (x - output) / time
            x = scheduler.step(output, timestep, x).prev_sample
        if output_type == "latent":
            return ImagePipelineOutput(x)

        if self.vae is not None:
            scale, shift = (x.new_tensor(self.config[key]).view(-1, 1, 1) for key in ("latent_scale", "latent_shift"))
            x = self.vae.decode((x / scale + shift).to(self.vae.dtype), return_dict=False)[0]
        self.maybe_free_model_hooks()
        images = (x.float() / 2 + 0.5).clamp(0, 1)
        array = images.permute(0, 2, 3, 1).cpu().numpy()
        return ImagePipelineOutput(
            self.numpy_to_pil(array) if output_type == "pil" else {"np": array, "pt": images}[output_type]
        )
