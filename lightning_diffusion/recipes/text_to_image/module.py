"""The module that the text-to-image recipes share: their loss, and their sampling with classifier-free guidance."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from textwrap import shorten
from typing import Any, ClassVar, cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from lightning_diffusion.data.captioned.captions import with_placeholder_filled
from lightning_diffusion.data.captioned.examples import PRESERVED
from lightning_diffusion.data.captioned.prompt_file import as_prompt_lines
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.ddpm import DDPMSampling
from lightning_diffusion.diffusion.guidance import Guide
from lightning_diffusion.diffusion.objective import Objective
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.diffusion.samplers import SamplerOptions, Solver
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import make_grid, to_pixels
from lightning_diffusion.models.adapters.dropout import RankDropout
from lightning_diffusion.models.adapters.lora import Adapter, without_adapters
from lightning_diffusion.models.encoders.latent_codec import LatentCodec
from lightning_diffusion.models.encoders.text import Condition, PromptEncoder, TextEncoder, count_tokens
from lightning_diffusion.models.families.base import ModelFamily
from lightning_diffusion.runtime import ranks
from lightning_diffusion.sampling.files import SampleRequest, finite, sample_notes
from lightning_diffusion.sampling.images import mixed_preview_grid, preview_grid, write_images
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)

_say_once = cache(log.info)

_VALIDATION_PREVIEWS, _PREVIEW_STEPS = 4, 16
_NO_CONDITIONS = ("pixels", "moments", "latents", "tokens", "token_mask", "captions", "loss_mask", "prior.", PRESERVED)


@dataclass(frozen=True, kw_only=True)
class Prompting(SamplerOptions):
    """The sampling options of a text-to-image model.

    Args:
        prompt: The text to draw at every seed.
        prompts: Without a `prompt`, seed n gets entry n of this list, cyclically; by default some training captions.
            For previews, an entry may be a mapping of its `prompt`, its `seed` and further options.
        negative_prompt: The text that guidance steers away from.
        width: The image's width in pixels; by default the training resolution.
        height: The image's height in pixels; by default the training resolution.
    """

    prompt: str | None = None
    prompts: Sequence[Any] = ()
    negative_prompt: str | None = None
    guidance: float = 7.5
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    @property
    def texts(self) -> list[str]:
        """Every text that sampling may encode."""
        return [*(self.prompts if self.prompt is None else ()), self.prompt or "", self.negative_prompt or ""]

    def prompt_for(self, seed: int) -> str:
        return (
            self.prompt if self.prompt is not None else self.prompts[seed % len(self.prompts)] if self.prompts else ""
        )


@dataclass(frozen=True, kw_only=True)
class TextSampling(Prompting, DDPMSampling):
    solver: Solver = "ddim"


class TextToImageModule(DiffusionModule):
    """Trains a denoiser on latents under text conditions. A recipe's constructor builds the parts below."""

    sampling_type: ClassVar[type[Any]] = TextSampling
    sample_seeds, evaluation_seeds = "0-3", "0-499"
    fp8_excluded = ("lora_", "time_emb_proj")
    always_autocast = True
    logged_terms = ("instance", "prior", "preservation")
    batch_names = ("pixels", "captions")
    fixed_shapes = False  # Buckets differ in shape.

    model: Any
    family: ModelFamily
    codec: LatentCodec
    text: PromptEncoder | None
    objective: Objective
    adapter: Adapter | None = None
    rank_dropout: RankDropout | None = None

    channels: int  # the channels of the denoiser's input
    factor: int  # the downsampling factor from the image to what the denoiser sees
    side_multiple: int  # an image's width and height must be multiples of this
    half_base = False  # whether the base is held in bf16, and must run in it

    def blocks(self) -> Iterable[nn.Module]:
        return self.family.blocks(self.model)

    # Training.

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """Returns the diffusion loss, plus those of output preservation and of any class images."""
        if self.rank_dropout and self.training:
            self.rank_dropout.draw(self.run.config.seed, self.progress.step)
        terms = self.diffusion_losses(batch.tensors, batch.random)
        if class_images := _under("prior.", batch.tensors):
            terms["prior"] = self.diffusion_losses(class_images, batch.random.branch("prior"))["instance"]
        loss = terms["instance"]
        for name, weight in (("prior", "prior_loss_weight"), ("preservation", "preservation_weight")):
            if name in terms:
                loss = loss + self.hparams[weight] * terms[name]
        return {"loss": loss, **terms} if len(terms) > 1 else {"loss": loss}

    def diffusion_losses(self, tensors: Mapping[str, Tensor], random: ExampleRandom) -> dict[str, Tensor]:
        """Returns each example's squared error under `objective`, which is a DDPM or a rectified flow.

        If the batch has the captions without their trigger, the adapter's effect under those is a second term.
        """
        clean = tensors["latents"].float() if "latents" in tensors else self.codec.latents_of(tensors, random)
        noise = random.normal("noise", *clean.shape[1:])
        if self.hparams.offset_noise:
            noise = noise + self.hparams.offset_noise * random.normal("offset", clean.shape[1], 1, 1)
        condition = self.condition(tensors)
        if "sizes" not in condition:
            condition["sizes"] = self._sizes(len(clean), clean.shape[3] * self.factor, clean.shape[2] * self.factor)
        mask = self.codec.mask_for(clean, tensors["loss_mask"] / 255) if "loss_mask" in tensors else None
        terms = {}

        def network(x: Tensor, time: Tensor) -> Tensor:
            if plain := _under(PRESERVED, tensors):
                terms["preservation"] = self._adapters_effect(x, time, {**condition, **self.condition(plain)})
            return self(x, time, condition)

        terms["instance"] = self.objective.loss(network, clean, random, noise, mask)
        return terms

    def _adapters_effect(self, x: Tensor, time: Tensor, condition: Condition) -> Tensor:
        """Returns each example's mean squared difference between the predictions with and without the adapter."""
        with torch.no_grad(), without_adapters(self.model):
            base = self(x, time, condition)
        torch.clear_autocast_cache()  # It would hand out the weights as they were cast without gradients.
        return (self(x, time, condition) - base).square().flatten(1).mean(1)

    def forward(self, x: Tensor, timesteps: Tensor, condition: Condition) -> Tensor:
        needs_autocast = self.half_base and not torch.is_autocast_enabled(x.device.type)
        with torch.autocast(x.device.type, torch.bfloat16) if needs_autocast else nullcontext():
            return self.family.denoise(self.model, x, timesteps, condition)

    def condition(self, tensors: Mapping[str, Any]) -> Condition:
        """Returns a batch's text embeddings, which it has already unless the encoder runs in every step."""
        text = cast(TextEncoder, self.text)(tensors) if "tokens" in tensors else {}
        if "captions" in tensors:  # From a user's own DataLoader.
            text = cast(PromptEncoder, self.text).embed(tensors["captions"], self.device)
        return {name: t for name, t in {**tensors, **text}.items() if not name.startswith(_NO_CONDITIONS)}

    def _sizes(self, count: int, width: int, height: int) -> Tensor:
        """Returns SDXL's size condition for images that were neither resized nor cropped."""
        return torch.tensor([[height, width, 0, 0, height, width]] * count).to(self.device, non_blocking=self.on_gpu)

    def text_dtype(self, precision: str) -> torch.dtype:
        """Returns the dtype in which training uses embeddings, so that the cache holds no more bits than that."""
        return {"32-true": torch.float32, "16-mixed": torch.float16}.get(precision, torch.bfloat16)

    @property
    def latent_geometry(self) -> tuple[int, int]:
        """The channels of the autoencoder's latents, and its downsampling factor."""
        return self.channels // self.codec.patch**2, self.factor // self.codec.patch

    # Sampling.

    def sampling(self, **options: Any) -> Any:
        sampling = super().sampling(**options)
        self.objective.check(sampling)
        width, height = self._size(sampling)
        for name, side in (("width", width), ("height", height)):
            if side % self.side_multiple or side > 8192:
                raise UserError(f"{name}={side} must be a multiple of {self.side_multiple}, up to 8192.")
        trigger = self.run.config.data.get("trigger")
        prompts = [with_placeholder_filled(one.text, trigger) for one in as_prompt_lines(sampling.prompts)]
        prompt = sampling.prompt and with_placeholder_filled(sampling.prompt, trigger)
        return replace(sampling, width=width, height=height, prompt=prompt, prompts=prompts)

    def suitable_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Fits the options of a prompt file's line to this model, as kohya's scripts do, and says what it changes."""
        suitable = dict(options)
        for key, what in (("mu", "flow shift"), ("reference", "control image")):
            if key in suitable and not hasattr(self.sampling_type, key):
                del suitable[key]
                _say_once(f"The prompts' {what} does not apply to this model.")
        for key in ("width", "height"):
            if isinstance(side := suitable.get(key), int) and side % self.side_multiple:
                suitable[key] = max(1, side // self.side_multiple) * self.side_multiple
                _say_once(f"A prompt's {key} of {side} becomes {suitable[key]}, a multiple of {self.side_multiple}.")
        return suitable

    def _size(self, sampling: Prompting) -> tuple[int, int]:
        return sampling.width or self.hparams.resolution, sampling.height or self.hparams.resolution

    def generate(self, seeds: Sequence[int], sampling: Prompting) -> Tensor:
        """Returns one sample per seed, in the scale that the model trains on."""
        with torch.no_grad():
            return self.generate_under(seeds, self.cond(seeds, sampling), sampling)

    def generate_under(self, seeds: Sequence[int], cond: Condition, sampling: Prompting) -> Tensor:
        """Returns one sample per seed under the given conditions, in the place of those of `sampling`'s prompts."""
        width, height = self._size(sampling)
        shape = self.channels, height // self.factor, width // self.factor
        noise = torch.stack([self.family.initial_noise(seed, *shape) for seed in seeds])
        uncond = [self.uncond(sampling)] * len(seeds) if sampling.guidance != 1 else []
        both = self.family.batch_conditions([cond, *uncond], self.device)
        both["sizes"] = self._sizes(len(seeds) + len(uncond), width, height)
        if self.text is not None:
            self.text.leave_device()

        def network(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
            if guide is None:
                return self(x, time, {name: values[: len(x)] for name, values in both.items()})
            return guide(*self(torch.cat([x, x]), torch.cat([time, time]), both).chunk(2))

        return self.objective.sample(network, noise.to(self.device), sampling)

    def embed(self, prompts: Sequence[str]) -> Condition:
        if self.text is None:
            raise UserError("This model was trained on supplied embeddings. Give embeddings=, or model.text_encoder=.")
        return self.text.embed_prompts(prompts, self.device)

    def cond(self, seeds: Sequence[int], sampling: Prompting) -> Condition:
        """Returns the embeddings of the seeds' prompts."""
        return self.embed([sampling.prompt_for(seed) for seed in seeds])

    def uncond(self, sampling: Prompting) -> Condition:
        """Returns the embedding that classifier-free guidance steers away from, for one example."""
        return self.embed([sampling.negative_prompt or ""])

    def decode(self, samples: Tensor) -> Tensor:
        if self.codec.autoencoder is None:  # Latents of an unknown kind: a preview can only show their first channels.
            return to_pixels(samples[:, : 3 if samples.shape[1] >= 3 else 1] / 2)
        return self.codec.decode(samples)

    def pictures(self, seeds: Sequence[int], sampling: Any = None) -> Tensor:
        """Returns a uint8 image for each seed, shaped (N, channels, height, width)."""
        return self.decode(finite(self.generate(seeds, sampling or self.sampling())))

    # The verbs and previews.

    def prepare_sampling(self, samplings: Sequence[Any], device: torch.device) -> None:
        if self.text is None or self.run.data is not None:  # Training has warned of its own captions.
            return
        worded = [one for one in samplings if not getattr(one, "embeddings", None)]
        for text in filter(None, dict.fromkeys(text for sampling in worded for text in sampling.texts)):
            if "[trigger]" in text and not self.run.config.data:
                raise UserError("This file does not hold its trigger word. Type the word in the place of [trigger].")
            tokenizer, limit = self.text.token_limit()
            if limit and count_tokens(tokenizer, text) > limit:
                log.warning("This prompt is cut at %s tokens: %s", limit, shorten(text, 80))

    def check_sampling(self) -> None:
        if self.codec.autoencoder is not None:
            self.codec.autoencoder.require_channels(self.channels)
        if self.text is not None and not self.text.trained and self.run.data is not None:
            self.embed(["", *self.sampling().prompts])

    def describe(self, seed: int, sampling: Prompting) -> dict[str, str]:
        return {"seed": str(seed), **sample_notes(sampling, self.run.choices), "prompt": sampling.prompt_for(seed)}

    def sample_batch_size(self, sampling: Prompting) -> int:
        width, height = self._size(sampling)
        return max(1, min(64, 2**20 // (width * height)))

    def picture_side(self) -> int:
        return min(self._size(self.sampling()))

    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        write_images(self, request, sampling, sample_notes(sampling, self.run.choices))

    def preview_sampling(self) -> Any:
        """Returns the previews' options. Unless `sample.steps` is set, they take fewer steps than `sample` would."""
        sampling = self.sampling()
        if "steps" in self.run.config.sample:
            return sampling
        return replace(sampling, steps=min(sampling.steps, _PREVIEW_STEPS))

    def own_previews(self) -> list[tuple[int, Any]]:
        """Returns the seed and the options of each preview prompt, if any of the prompts has options of its own."""
        lines, previews = as_prompt_lines(self.run.config.sample.get("prompts") or ()), []
        if not any(line.options or line.seed is not None for line in lines):
            return []
        for number, line in enumerate(lines):
            try:
                options = {"steps": self.preview_sampling().steps, **self.suitable_options(line.options)}
                previews.append(
                    (number if line.seed is None else line.seed, self.sampling(**options, prompt=line.text))
                )
            except UserError as error:
                raise UserError(f"{line.place}: {error}") from error
        return previews

    def prompted_previews(self, count: int, batch_size: int) -> dict[str, Tensor]:
        if own := self.own_previews()[:count]:
            return {"samples": mixed_preview_grid(self, own)}
        size = batch_size if self.family.takes_batches else 1  # Sharded ranks must all make the same number of passes.
        return {"samples": preview_grid(self, self.preview_sampling(), count, size)}

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor]:
        data, sampling, grids = self.run.data, self.preview_sampling(), self.prompted_previews(count, batch_size)

        def draw(positions: Sequence[int]) -> Tensor:
            condition = self.condition(data.validation_batch(positions).to(self.device).tensors)
            return self.decode(self.generate_under(positions, condition, replace(sampling, prompt=None)))

        if (held_out := data.splits[1]) is not None:
            positions = range(min(_VALIDATION_PREVIEWS, math.ceil(count / 4), len(held_out.indices)))
            grids["validation"] = make_grid(torch.cat(list(ranks.map_batches(draw, positions, 1))))
        return grids

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        usual, own = self.sampling(), [sampling for _, sampling in self.own_previews()]
        largest_own = max(own, key=lambda sampling: sampling.width * sampling.height, default=None)
        self.decode(self.generate(range(1 if own else count), replace(largest_own or usual, steps=1)))


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
