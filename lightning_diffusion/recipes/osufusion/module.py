"""OsuFusion as a Lightning module."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lightning_diffusion.config.build import Fraction
from lightning_diffusion.config.sections import Section
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.flow import Flow
from lightning_diffusion.diffusion.guidance import Guide
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import Adapter, merge_adapters
from lightning_diffusion.models.adapters.writing import write_peft_adapter
from lightning_diffusion.models.frozen_base import FrozenBase, refuse_without_adapter
from lightning_diffusion.models.packing import Quantization
from lightning_diffusion.models.pretrained import weights_digest
from lightning_diffusion.models.weight_source import weight_source
from lightning_diffusion.recipes.osufusion import judging
from lightning_diffusion.recipes.osufusion.audio import BINS, read_audio, require_osu_libraries, spectrogram
from lightning_diffusion.recipes.osufusion.data.dataset import find_entries
from lightning_diffusion.recipes.osufusion.datamodule import OsuFusionData
from lightning_diffusion.recipes.osufusion.mapset import write_mapset
from lightning_diffusion.recipes.osufusion.network import LEVELS, UNet1D
from lightning_diffusion.recipes.osufusion.objectives import objective_named
from lightning_diffusion.recipes.osufusion.plots import plot
from lightning_diffusion.recipes.osufusion.pulses import as_pulses, as_toggles, with_likeliest_hits
from lightning_diffusion.recipes.osufusion.sampling import OsuFusionSampling
from lightning_diffusion.recipes.osufusion.windows import blended
from lightning_diffusion.sampling.files import SampleRequest, sample_notes
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.exporting import Exporters, write_export
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stored_models import load_part, read_stored

# What settings left at None become, unless there is a pretrained model to follow.
SMALL = {
    "width": 24,
    "depth": 1,
    "heads": 2,
    "head_width": 16,
    "attention_from": 3,
    "audio_skips": True,
    "objective": "flow",
    "pulses": True,
}

_ADAPTED = ("to_q", "to_kv", "conv1", "conv2")
_REAL_WIDTH = 128  # A narrower network is a toy.
_FRAMES_AT_ONCE = 16_384


class _Defaults(RecipeDefaults):
    def for_full_size(self, model: Section) -> list[str]:
        width = _with_base(model)["width"]
        return ["osufusion"] if isinstance(width, int) and width >= _REAL_WIDTH else []

    def for_method(self, model: Section, data: Section) -> list[str]:
        return ["osufusion_diffusion"] if _with_base(model)["objective"] == "diffusion" else []

    def inherited_keys(self, model: Section) -> Sequence[str]:
        return "audio_skips", "pulses"

    def toy_advice(self, module: Any) -> str | None:
        return None if module.hparams.width >= _REAL_WIDTH else "For a real one, add model.width=128."


class OsuFusionModule(DiffusionModule):
    """Denoises a beatmap's six signals, given its song. The sizes that are left at null follow any `pretrained`.

    Args:
        width: The base channel count, at least 4; 24 by default.
        depth: The pairs of residual and transformer blocks in each level of the UNet; 1 by default.
        heads: The query heads, which share one key and value head; 2 by default.
        head_width: The channels of a head; 16 by default.
        attention_from: How many of the four levels, from the finest on, have no attention; 3 by default.
        audio_skips: Adds the audio's features at every level of the UNet, and not only at the bottom; on by default.
        pulses: Shows the network each hit and new combo as a pulse, and not as a toggle; on by default.
        objective: `flow` (the default) for a rectified flow, or `diffusion` for noise prediction.
        context_dropout: The fraction of examples trained without their settings and stars, for guidance.
        pretrained: With an adapter, the checkpoint or export of the base.
        adapter: `lora` or `dora` on a `pretrained` base; `none` trains every weight.
        rank: The adapter's rank.
        alpha: The adapter's alpha; by default its rank.
        quantize: Stores the frozen base as `int8`, which also multiplies in int8, `int8_weights`, `fp8` or `nf4`.
        swap_blocks: How many blocks of the frozen base stay in host memory between their uses.
    """

    sampling_type, defaults = OsuFusionSampling, _Defaults()
    architecture_keys = (*SMALL, "adapter", "rank", "alpha", "pretrained_digest")
    free_keys = ("pretrained", "fixed_length", "quantize", "swap_blocks")
    always_autocast = True
    preview_scores, batch_names = ("onset_f1",), ("signal", "audio", "context")

    model: UNet1D

    def __init__(
        self,
        width: Annotated[int, Field(ge=4)] | None = None,
        *,
        depth: PositiveInt | None = None,
        heads: PositiveInt | None = None,
        head_width: Annotated[int, Field(gt=0, multiple_of=2)] | None = None,
        attention_from: Annotated[int, Field(ge=0, le=LEVELS)] | None = None,
        objective: Literal["diffusion", "flow"] | None = None,
        context_dropout: Fraction = 0.5,
        pretrained: str | None = None,
        pretrained_digest: str | None = None,
        adapter: Literal["none", "lora", "dora"] = "none",
        rank: PositiveInt = 32,
        alpha: PositiveFloat | None = None,
        fixed_length: bool = True,
        quantize: Quantization = "none",
        swap_blocks: NonNegativeInt = 0,
        audio_skips: bool | None = None,
        pulses: bool | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if (adapter == "none") != (pretrained is None):
            raise UserError(
                "model.adapter and model.pretrained go together: an adapter needs a trained base. "
                "To train all of a model's weights further, use init_from."
            )
        refuse_without_adapter(self.hparams.adapter, quantize, swap_blocks)
        self.fixed_shapes, base = fixed_length, None
        if pretrained:
            base = weight_source().trained_model(Path(pretrained), partial(_load_base, pretrained, pretrained_digest))
        for key, default in SMALL.items():
            if base and self.hparams[key] not in (None, base.hparams[key]):
                raise UserError(
                    f"model.{key}={self.hparams[key]}, but {pretrained} has {base.hparams[key]}. Set it to null."
                )
            if self.hparams[key] is None:
                self.hparams[key] = base.hparams[key] if base else default
        self.hparams.update(pretrained_digest=base and weights_digest(base.model))
        self.objective = objective_named(self.hparams.objective)
        self.model = base.model.train() if base else UNet1D(*(self.hparams[key] for key in list(SMALL)[:-2]))
        if lora := Adapter.of(self.hparams):
            lora.add_to(self.model, _ADAPTED)
            self.frozen_base = FrozenBase(
                self.model, list(self.blocks()), quantize, swap_blocks
            ).load_unless_postponed()

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.levels()

    def check_batch(self, tensors: Mapping[str, Tensor]) -> int:
        return sum(len(values) for name, values in tensors.items() if name.endswith("signal"))

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """Returns each example's loss. Examples of different lengths come in groups, as in `0/signal`, `1/signal`."""
        groups = [name.removesuffix("signal") for name in batch.tensors if name.endswith("signal")] or [""]
        keys = batch.keys.split([len(batch[f"{group}signal"]) for group in groups])
        return {"loss": torch.cat([self.group_loss(batch, *pair) for pair in zip(groups, keys, strict=True)])}

    def group_loss(self, batch: Batch, group: str, keys: Tensor) -> Tensor:
        random, (clean, audio, context) = ExampleRandom(keys), (batch[f"{group}{name}"] for name in self.batch_names)
        clean = as_pulses(clean) if self.hparams.pulses else clean
        dropped = random.uniform("context dropout") < self.hparams.context_dropout
        return self.objective.loss(lambda x, time: self.model(x, audio, time, context, dropped), clean, random)

    # Sampling.

    def sampling(self, **options: Any) -> OsuFusionSampling:
        sampling: OsuFusionSampling = super().sampling(**options)
        is_flow = isinstance(self.objective, Flow)
        if is_flow and sampling.spacing != "leading":
            raise UserError("spacing applies only with model.objective=diffusion.")
        if not is_flow and (sampling.mu or sampling.solver in ("midpoint", "heun")):
            raise UserError("mu, solver=midpoint and solver=heun apply only with model.objective=flow.")
        can_choose_hits = is_flow and self.hparams.pulses
        if sampling.rhythm == "likeliest" and not can_choose_hits:
            raise UserError("rhythm=likeliest needs model.objective=flow and model.pulses=true.")
        rhythm = sampling.rhythm or ("likeliest" if can_choose_hits else "sampled")
        steps, solver = (16, "midpoint") if is_flow else (35, "ddim")
        sampling = replace(sampling, steps=sampling.steps or steps, solver=sampling.solver or solver, rhythm=rhythm)
        self.objective.check(self._for_the_objective(sampling))
        return sampling

    def _for_the_objective(self, sampling: OsuFusionSampling) -> Any:
        """Returns the sampler's options. For a flow, `steps` counts time points, so the solver takes one fewer."""
        return (
            replace(sampling, steps=max(1, (sampling.steps or 1) - 1)) if isinstance(self.objective, Flow) else sampling
        )

    @torch.no_grad()
    def generate(
        self,
        features: np.ndarray,
        context: np.ndarray,
        seed: int,
        sampling: OsuFusionSampling,
        at_once: int | None = None,
    ) -> np.ndarray:
        """Samples the signal, (6, frames), for a spectrogram of any length. `at_once` windows share a forward pass."""
        audio, cond = torch.from_numpy(features), torch.from_numpy(context).to(self.device)
        at_once = at_once or self.sample_batch_size(sampling)

        def network(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
            def on_windows(windows: Tensor, heard: Tensor) -> Tensor:
                count = (2 if guide else 1) * len(windows)
                dropped = torch.arange(count, device=self.device) >= len(windows)
                inputs = torch.cat([windows, windows]) if guide else windows
                output = self.model(inputs, heard, time.float().expand(count), cond.expand(count, -1), dropped)
                return guide(*output.chunk(2)) if guide else output

            return blended(on_windows, x[0], audio, sampling.window, at_once)[None]

        noise = ExampleRandom.for_seeds([seed], self.device).normal("noise", features.shape[1], 6).mT
        options = self._for_the_objective(sampling)
        if sampling.rhythm == "sampled":
            signal = self.objective.sample(network, noise, options)[0].cpu().numpy()
        else:
            signal = with_likeliest_hits(cast(Flow, self.objective), network, noise, options)[0].cpu().numpy()
        return as_toggles(signal) if self.hparams.pulses else signal

    def sample_batch_size(self, sampling: OsuFusionSampling) -> int:
        return max(1, _FRAMES_AT_ONCE // sampling.window)

    def write_samples(self, request: SampleRequest, sampling: OsuFusionSampling) -> None:
        require_osu_libraries()
        write_mapset(
            partial(self.generate, sampling=sampling, at_once=request.batch_size),
            request,
            sampling,
            sample_notes(sampling, self.run.choices),
        )

    def check_sampling(self) -> None:
        audio = self.sampling().audio
        self._preview_song = None if audio is None else spectrogram(read_audio(audio))

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor | float]:
        train, held_out = self.run.data.entries
        sampling = replace(self.sampling(), guidance=1.0)
        one_per_song = list({entry.song: entry for entry in held_out or train}.values())[:count]
        frames = max(judging.EXCERPT_FRAMES, sampling.window)
        score, pictures = judging.judge_excerpts(partial(self.generate, sampling=sampling), one_per_song, frames)
        results: dict[str, Tensor | float] = {"channels": pictures, **({"onset_f1": score} if held_out else {})}
        if (song := self._preview_song) is not None:
            start = max(0, (song.shape[1] - frames) // 2)
            excerpt = song[:, start : start + frames]
            signal = self.generate(excerpt, sampling.context, 0, sampling)
            results["song"] = plot("Seed 0", excerpt, [signal], start)
        return results

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        sampling = replace(self.sampling(), guidance=1.0, steps=1, solver="euler")
        silence = np.zeros((BINS, max(judging.EXCERPT_FRAMES, sampling.window)), np.float32)
        self.generate(silence, sampling.context, 0, sampling)

    def measure(self, reference: Path | None, sampling: OsuFusionSampling, seeds: Sequence[int]) -> dict[str, Any]:
        require_osu_libraries()
        skip = self.run.config.data.get("skip_unreadable", False)
        entries = (
            find_entries(reference, skip, "reference") if reference else self.run.reopen_data(OsuFusionData).entries[1]
        )
        if not entries:
            raise UserError("This checkpoint has no held-out songs. Give reference=<folder from `prepare`>.")
        return judging.judge_songs(partial(self.generate, sampling=sampling), entries, seeds)

    # Exports.

    def exporters(self) -> Exporters:
        formats = {**super().exporters(), "merged": self._export_merged}
        if self.hparams.adapter != "none":
            formats["peft"] = lambda out: write_peft_adapter(self.model, out)
        return formats

    def _export_merged(self, out: Path) -> None:
        if self.frozen_base:
            self.frozen_base.load_whole()
        merge_adapters(network := deepcopy(self.model))
        whole = {"adapter": "none", "pretrained": None, "pretrained_digest": None, "quantize": "none", "swap_blocks": 0}
        write_export(self, out, network.state_dict(prefix="model."), **whole)


def _with_base(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the architecture's settings, with a pretrained model's in the place of those that are null."""
    path = model.get("pretrained")
    base = read_stored(Path(path), "model.pretrained").config.model if path and Path(path).exists() else SMALL
    return {key: model.get(key) or base.get(key) for key in SMALL}


def _load_base(path: str, digest: str | None) -> OsuFusionModule:
    """Loads an adapter's base, which its checkpoint omits, and refuses weights other than those it was trained on."""
    base = load_part(Path(path), "model.pretrained", OsuFusionModule, "an OsuFusion model")
    if base.hparams.adapter != "none":
        raise UserError(f"model.pretrained={path} is not a whole OsuFusion model. Merge an adapter with format=merged.")
    if digest not in (None, weights_digest(base.model)):
        raise UserError(f"model.pretrained={path} has other weights than this adapter was trained on.")
    return base
