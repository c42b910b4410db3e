"""The base for text-to-image recipes: a family's network, trained on latents under an objective."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any, ClassVar, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.ddpm import DDPMSampling
from lightning_diffusion.diffusion.guidance import Guide
from lightning_diffusion.diffusion.objective import Objective
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import SamplerOptions
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import make_grid, to_pixels
from lightning_diffusion.models.encoders.autoencoder import Autoencoder, sample_moments
from lightning_diffusion.models.encoders.text import Condition, PromptEncoder, TextEncoder, count_tokens
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.image_module import ImageModule

log = logging.getLogger(__name__)

_VALIDATION_PREVIEWS = 4
_NO_CONDITIONS = ("pixels", "moments", "latents", "tokens", "token_mask", "captions", "loss_mask", "prior.")


@dataclass(frozen=True, kw_only=True)
class Prompting(SamplerOptions):
    """Without a `prompt`, seed n gets entry n of `prompts`, cyclically. `width` and `height` are in pixels."""

    prompt: str | None = None
    prompts: Sequence[str] = ()
    negative_prompt: str | None = None
    guidance: float = 7.5
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    def prompt_for(self, seed: int) -> str:
        return (
            self.prompt if self.prompt is not None else self.prompts[seed % len(self.prompts)] if self.prompts else ""
        )


@dataclass(frozen=True, kw_only=True)
class TextSampling(Prompting, DDPMSampling):
    solver: str = "ddim"


class TextToImageModule(ImageModule):
    """A recipe sets the parts below and its latent space. `hparams` must hold `resolution` and `offset_noise`."""

    sampling_type: ClassVar[type[Any]] = TextSampling
    fp8_excluded = ("lora_", "time_emb_proj")
    always_autocast = True
    fewest_steps = 1
    logged_terms = ("instance", "prior")
    batch_names = ("pixels", "captions")

    model: Any
    family: Any  # with `predict` and `blocks`
    objective: Objective
    autoencoder: Autoencoder | None
    text: PromptEncoder | None
    factor: int  # the pixels along a latent's side
    samples_posterior = True  # or else trains on its mean

    def __init__(self) -> None:
        super().__init__()
        self._embedded: dict[str, Condition] = {}

    @property
    def side_multiple(self) -> int:
        """Of a picture's width and height."""
        return self.factor

    @property
    def latent_geometry(self) -> tuple[int, int]:
        """The channels of the autoencoder's latents, and the pixels along one's side."""
        return self.model.config.in_channels, self.factor

    def blocks(self) -> Iterable[nn.Module]:
        return self.family.blocks(self)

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
        condition = self.condition(tensors)
        if "sizes" not in condition:
            condition["sizes"] = self._sizes(len(clean), clean.shape[3] * self.factor, clean.shape[2] * self.factor)
        masked = {"mask": self.latent_mask(tensors["loss_mask"] / 255)} if "loss_mask" in tensors else {}
        return self.objective_for(clean).loss(lambda x, time: self(x, time, condition), clean, random, noise, **masked)

    def text_dtype(self, precision: str) -> torch.dtype:
        """Returns the type in which training uses embeddings, so that the cache holds no more bits than that."""
        return {"32-true": torch.float32, "16-mixed": torch.float16}.get(precision, torch.bfloat16)

    def objective_for(self, latents: Tensor) -> Objective:
        """A subclass may let the noise levels follow the pictures' size."""
        return self.objective

    def latent_mask(self, mask: Tensor) -> Tensor:
        return functional.avg_pool2d(mask, self.factor)

    def _sizes(self, count: int, width: int, height: int) -> Tensor:
        """Of images that were neither resized nor cropped."""
        return torch.tensor([[height, width, 0, 0, height, width]] * count).to(self.device, non_blocking=self.on_gpu)

    def _latents(self, tensors: Mapping[str, Tensor], random: ExampleRandom) -> Tensor:
        if "latents" in tensors:  # Supplied by the user, and used as they are.
            return tensors["latents"].float()
        moments = (
            tensors["moments"]
            if "moments" in tensors
            else cast(Autoencoder, self.autoencoder).encode(tensors["pixels"])
        )
        if not self.samples_posterior:
            return self.scale_latents(moments.chunk(2, dim=1)[0])
        noise = random.normal("posterior", moments.shape[1] // 2, *moments.shape[2:])
        return self.scale_latents(sample_moments(moments, noise))

    def condition(self, tensors: Mapping[str, Any]) -> Condition:
        text = cast(TextEncoder, self.text)(tensors) if "tokens" in tensors else {}
        if "captions" in tensors:  # From a user's own DataLoader.
            text = cast(PromptEncoder, self.text).embed(tensors["captions"], self.device)
        return {name: t for name, t in {**tensors, **text}.items() if not name.startswith(_NO_CONDITIONS)}

    def forward(self, x: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        return self.family.predict(self.model, x, timesteps, condition)

    # Sampling.

    def sampling(self, **options: Any) -> Any:
        sampling = super().sampling(**options)
        self.objective.check(sampling)
        for name, side in zip(("width", "height"), self._size(sampling), strict=True):
            if side % self.side_multiple or side > 8192:
                raise UserError(f"{name}={side} must be a multiple of {self.side_multiple}, up to 8192.")
        return sampling

    def _size(self, sampling: Prompting) -> tuple[int, int]:
        return sampling.width or self.hparams["resolution"], sampling.height or self.hparams["resolution"]

    def prepare_sampling(self, samplings: Sequence[Any], device: torch.device) -> None:
        if self.text is None or self.run.data is not None:  # Training has warned of its own captions.
            return
        worded = [one for one in samplings if not getattr(one, "embeddings", None)]
        texts = [
            text for one in worded for text in [*([one.prompt] if one.prompt else one.prompts), one.negative_prompt]
        ]
        for text in filter(None, dict.fromkeys(texts)):
            tokenizer, limit = self.text.token_limit()
            if limit and count_tokens(tokenizer, text) > limit:
                log.warning("This prompt is cut at %s tokens: %s", limit, shorten(text, 80))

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
        return self.joined([known[prompt] for prompt in prompts])

    def wanted(self, seeds: Sequence[int], sampling: Prompting) -> Condition:
        return self.embed([sampling.prompt_for(seed) for seed in seeds])

    def unwanted(self, sampling: Prompting) -> Condition:
        """What guidance steers away from, for one example."""
        return self.embed([sampling.negative_prompt or ""])

    def generate(self, seeds: Sequence[int], sampling: Prompting) -> Tensor:
        with torch.no_grad():
            return self._generate(seeds, self.wanted(seeds, sampling), sampling)

    def _generate(self, seeds: Sequence[int], wanted: Condition, sampling: Prompting) -> Tensor:
        width, height = self._size(sampling)
        noise = torch.stack([self.noise(seed, height // self.factor, width // self.factor) for seed in seeds])
        copies = 1 + (sampling.guidance != 1)
        both = self.joined([wanted, *([self.unwanted(sampling)] * len(seeds) if copies > 1 else [])])
        both["sizes"] = self._sizes(copies * len(seeds), width, height)
        if self.text is not None:
            self.text.leave_device()

        def network(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
            if guide is None:
                return self(x, time, {name: values[: len(x)] for name, values in both.items()})
            return guide(*self(torch.cat([x, x]), torch.cat([time, time]), both).chunk(2))

        return self.objective_for(noise).sample(network, noise.to(self.device), sampling)

    def noise(self, seed: int, rows: int, columns: int) -> Tensor:
        """What a diffusers pipeline draws from a CPU generator with this seed."""
        return torch.randn(self.model.config.in_channels, rows, columns, generator=torch.Generator().manual_seed(seed))

    def joined(self, conditions: Sequence[Condition]) -> Condition:
        """As one batch, on the device."""
        names = [name for name in conditions[0] if name != "sizes"]
        return {
            name: torch.cat([condition[name].to(self.device).float() for condition in conditions]) for name in names
        }

    def decode(self, samples: Tensor) -> Tensor:
        if self.autoencoder is None:  # Latents of an unknown kind: a preview can only show their first channels.
            return to_pixels(samples[:, : 3 if samples.shape[1] >= 3 else 1] / 2)
        return self.autoencoder.decode(self.unscale_latents(samples), rounded=True)

    def sample_notes(self, sampling: Prompting) -> dict[str, str]:
        width, height = self._size(sampling)
        return super().sample_notes(replace(sampling, width=width, height=height))

    def describe(self, seed: int, sampling: Prompting) -> dict[str, str]:
        return {**super().describe(seed, sampling), "prompt": sampling.prompt_for(seed)}

    def sample_batch_size(self, sampling: Prompting) -> int:
        width, height = self._size(sampling)
        return max(1, min(64, 2**20 // (width * height)))

    def picture_side(self) -> int:
        return min(self._size(self.sampling()))

    def check_sampling(self) -> None:
        if self.autoencoder is not None:
            self.autoencoder.require_channels(self.latent_geometry[0])
        if self.text is not None and not self.text.trained and self.run.data is not None:
            self.embed(["", *self.sampling().prompts])

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        pictures = dict(super().preview(count, batch_size))
        data, sampling = self.run.data, replace(self.sampling(), prompt=None)

        def draw(positions: Sequence[int]) -> Tensor:
            condition = self.condition(data.validation_batch(positions).to(self.device).tensors)
            return self.decode(self._generate(positions, condition, sampling))

        if (held_out := data.splits[1]) is not None:
            positions = range(min(_VALIDATION_PREVIEWS, len(held_out.indices)))
            pictures["validation"] = make_grid(torch.cat(list(ranks.map_batches(draw, positions, 1))))
        return pictures
