"""The base for text-to-image recipes: a diffusers UNet, trained as a DDPM on latents and sampled with DDIM."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from lightning_diffusion import ranks
from lightning_diffusion.config.build import Fraction
from lightning_diffusion.data.autoencoder import Autoencoder, sample_moments
from lightning_diffusion.data.pictures import make_grid, to_pixels
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.data.text_encoder import Condition, TextEncoder
from lightning_diffusion.diffusion import ddpm
from lightning_diffusion.diffusion.guidance import combine
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.image_module import ImageModule

log = logging.getLogger(__name__)

_VALIDATION_PREVIEWS = 4


@dataclass(frozen=True, kw_only=True)
class TextSampling:
    """Without a `prompt`, seed n gets entry n of `prompts`, cyclically. `width` and `height` are in pixels."""

    prompt: str | None = None
    prompts: Sequence[str] = ()
    negative_prompt: str | None = None
    steps: PositiveInt = 50
    guidance: float = 7.5
    guidance_rescale: Fraction = 0.0
    spacing: ddpm.Spacing = "trailing"
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    def prompt_for(self, seed: int) -> str:
        return (
            self.prompt if self.prompt is not None else self.prompts[seed % len(self.prompts)] if self.prompts else ""
        )


class TextToImageModule(ImageModule):
    """`hparams` must hold `resolution`, `min_snr_gamma`, `offset_noise`, and `scheduler` (as diffusers has it)."""

    sampling_type = TextSampling
    fp8_excluded = ("lora_", "time_emb_proj")
    always_autocast = True
    fewest_steps = 1

    model: Any
    alpha_bars: Tensor

    def assemble(
        self,
        autoencoder: Autoencoder | None,
        text: TextEncoder | None,
        factor: int,
        scale: Sequence[float],
        shift: Sequence[float],
    ) -> None:
        """Finish `__init__`. `factor` is the count of pixels along a latent's side."""
        self.autoencoder, self.text, self.factor = autoencoder, text, factor
        # Set by the data module when it needs an encoder for every batch, so that nothing unloads it.
        self.live_pictures = self.live_text = False
        self._embedded: dict[str, Condition] = {}
        scheduler = self.ddim_scheduler()
        self.prediction: ddpm.Prediction = scheduler.config.prediction_type
        if self.prediction not in ("epsilon", "v_prediction"):
            raise UserError(
                f"The model predicts {self.prediction}. Set model.prediction_type to epsilon or v_prediction."
            )
        if scheduler.alphas_cumprod[-1] == 0:
            if self.prediction == "epsilon":
                raise UserError(
                    "With zero terminal SNR, the last timestep's ε says nothing about the picture. "
                    "Set model.prediction_type=v_prediction or model.zero_terminal_snr=false."
                )
            if self.hparams["min_snr_gamma"]:
                log.warning(
                    "model.min_snr_gamma gives no weight to zero SNR, so the first sampling step goes untrained."
                )
        self.register_buffer("alpha_bars", scheduler.alphas_cumprod.float(), persistent=False)
        self.set_latent_space(scale, shift)

    def ddim_scheduler(self) -> Any:
        """A diffusers scheduler that samples as `generate` does by default."""
        from diffusers import DDIMScheduler

        ours = {"clip_sample": False, "set_alpha_to_one": True, "timestep_spacing": "trailing"}
        try:
            with torch.device("cpu"):  # Its values are read even when the network is only being measured.
                return DDIMScheduler(**{**self.hparams["scheduler"], **ours})
        except (NotImplementedError, TypeError) as error:
            raise UserError(f"model.scheduler is not a valid DDPM schedule: {error}") from error

    def blocks(self) -> Iterable[nn.Module]:
        kinds = ("ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer")
        return [part for part in self.modules() if type(part).__name__ in kinds]

    def has_fixed_shapes(self) -> bool:
        return False  # Buckets differ.

    # Training.

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        instance = self._error(batch.tensors, batch.random)
        prior = {name.removeprefix("prior."): t for name, t in batch.tensors.items() if name.startswith("prior.")}
        if not prior:
            return {"loss": instance}
        error = self._error(prior, batch.random.branch("prior"))
        return {
            "loss": instance + self.hparams.get("prior_loss_weight", 1.0) * error,
            "instance": instance,
            "prior": error,
        }

    def _error(self, tensors: Mapping[str, Tensor], random: ExampleRandom) -> Tensor:
        clean = self._latents(tensors, random)
        noise = random.normal("noise", *clean.shape[1:])
        if strength := self.hparams["offset_noise"]:
            noise = noise + strength * random.normal("offset", clean.shape[1], 1, 1)
        timesteps = (random.uniform("timestep") * len(self.alpha_bars)).long().clamp(max=len(self.alpha_bars) - 1)
        alpha_bar = self.alpha_bars[timesteps]
        noised, target = ddpm.noised_and_target(clean, noise, alpha_bar, self.prediction)
        error = (self(noised, timesteps, self.condition(tensors)) - target).square().flatten(1).mean(1)
        gamma = self.hparams["min_snr_gamma"]
        return error * ddpm.min_snr_weight(alpha_bar, gamma, self.prediction) if gamma else error

    def _latents(self, tensors: Mapping[str, Tensor], random: ExampleRandom) -> Tensor:
        if "latents" in tensors:  # Supplied by the user, and used as they are.
            return tensors["latents"].float()
        moments = (
            tensors["moments"]
            if "moments" in tensors
            else cast(Autoencoder, self.autoencoder).encode(tensors["pixels"])
        )
        noise = random.normal("posterior", moments.shape[1] // 2, *moments.shape[2:])
        return self.scale_latents(sample_moments(moments, noise))

    def condition(self, tensors: Mapping[str, Tensor]) -> Condition:
        text = cast(TextEncoder, self.text)(tensors) if "tokens" in tensors else tensors
        return {name: t for name, t in {**tensors, **text}.items() if name in ("hidden", "pooled", "sizes")}

    def forward(self, x: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        """The network's ε or v, in float32."""
        added = (
            {"text_embeds": condition["pooled"], "time_ids": condition["sizes"].float()}
            if "pooled" in condition
            else None
        )
        return self.model(x, timesteps, condition["hidden"].float(), added_cond_kwargs=added, return_dict=False)[
            0
        ].float()

    # Sampling.

    def sampling(self, **options: Any) -> TextSampling:
        sampling: TextSampling = super().sampling(**options)
        if sampling.steps > len(self.alpha_bars):
            raise UserError(f"steps={sampling.steps} is more than the model's {len(self.alpha_bars)} timesteps.")
        for name, side in zip(("width", "height"), self._size(sampling), strict=True):
            if side % self.factor or side > 8192:
                raise UserError(f"{name}={side} must be a multiple of {self.factor}, up to 8192.")
        return sampling

    def _size(self, sampling: TextSampling) -> tuple[int, int]:
        return sampling.width or self.hparams["resolution"], sampling.height or self.hparams["resolution"]

    def embed(self, prompts: Sequence[str]) -> Condition:
        """Remembered while the encoder is frozen, so that previews need it only once."""
        if self.text is None:
            raise UserError("This model was trained on supplied embeddings. Give embeddings=, or model.text_encoder=.")
        if self.text.trained:  # In one pass: under FSDP, every rank must make the same number.
            return self.text.embed(prompts, self.device)
        known = self._embedded
        for prompt in prompts:
            if prompt not in known:
                known[prompt] = self.text.embed([prompt], self.device)
        return _joined([known[prompt] for prompt in prompts], self.device)

    def wanted(self, seeds: Sequence[int], sampling: TextSampling) -> Condition:
        return self.embed([sampling.prompt_for(seed) for seed in seeds])

    def unwanted(self, sampling: TextSampling) -> Condition:
        """What guidance steers away from, for one example."""
        return self.embed([sampling.negative_prompt or ""])

    def generate(self, seeds: Sequence[int], sampling: TextSampling) -> Tensor:
        with torch.no_grad():
            return self._generate(seeds, self.wanted(seeds, sampling), sampling)

    def _generate(self, seeds: Sequence[int], wanted: Condition, sampling: TextSampling) -> Tensor:
        width, height = self._size(sampling)
        shape = (self.model.config.in_channels, height // self.factor, width // self.factor)
        # The noise that a diffusers pipeline draws from a CPU generator with this seed.
        noise = torch.stack([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        guided = sampling.guidance != 1
        condition = _joined([wanted, *([self.unwanted(sampling)] * len(seeds) if guided else [])], self.device)
        if self.text is not None and not self.live_text:
            self.text.leave_device()
        condition["sizes"] = torch.tensor(
            [[height, width, 0, 0, height, width]] * len(condition["hidden"]), device=self.device
        )

        def predict(x: Tensor, timestep: int) -> Tensor:
            x = torch.cat([x, x]) if guided else x
            output = self(x, torch.full((len(x),), timestep, device=x.device), condition)
            return (
                combine(output[: len(seeds)], output[len(seeds) :], sampling.guidance, sampling.guidance_rescale)
                if guided
                else output
            )

        offset = self.hparams["scheduler"].get("steps_offset", 0)
        timesteps = ddpm.ddim_timesteps(len(self.alpha_bars), sampling.steps, sampling.spacing, offset)
        return ddpm.sample_ddim(predict, noise.to(self.device), self.alpha_bars.tolist(), timesteps, self.prediction)

    def decode(self, samples: Tensor) -> Tensor:
        if self.autoencoder is None:  # Latents of an unknown kind: a preview can only show their first channels.
            return to_pixels(samples[:, : 3 if samples.shape[1] >= 3 else 1] / 2)
        return self.autoencoder.decode(self.unscale_latents(samples), rounded=True)

    def describe(self, seed: int, sampling: TextSampling) -> dict[str, str]:
        return {**super().describe(seed, sampling), "prompt": sampling.prompt_for(seed)}

    def sample_batch_size(self, sampling: TextSampling) -> int:
        width, height = self._size(sampling)
        return max(1, min(64, 2**20 // (width * height)))

    def picture_side(self) -> int:
        return min(self._size(self.sampling()))

    def load_decoder(self) -> None:
        if self.autoencoder is not None:
            self.autoencoder.require_channels(self.model.config.in_channels)
        if self.text is not None and not self.text.trained and self._trainer is not None:
            self.embed(["", *self.sampling().prompts])

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        pictures = dict(super().preview(count, batch_size))
        data, sampling = cast(Any, self.trainer).datamodule, replace(self.sampling(), prompt=None)

        def draw(positions: Sequence[int]) -> Tensor:
            condition = self.condition(data.validation_batch(positions).to(self.device).tensors)
            return self.decode(self._generate(positions, condition, sampling))

        if (held_out := data.splits[1]) is not None:
            positions = range(min(_VALIDATION_PREVIEWS, len(held_out.indices)))
            pictures["validation"] = make_grid(torch.cat(list(ranks.map_batches(draw, positions, 1))))
        return pictures

    def release(self) -> None:
        for encoder, live in ((self.autoencoder, self.live_pictures), (self.text, self.live_text)):
            if encoder is not None and not live:
                encoder.unload()


def _joined(conditions: Sequence[Condition], device: torch.device) -> Condition:
    names = [name for name in conditions[0] if name != "sizes"]
    return {name: torch.cat([condition[name].to(device).float() for condition in conditions]) for name in names}
