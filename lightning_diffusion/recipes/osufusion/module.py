"""OsuFusion as a Lightning module."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from lightning_diffusion.config.build import Fraction
from lightning_diffusion.data.architectures import only_measuring
from lightning_diffusion.data.pretrained import weights_digest
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.diffusion.guidance import combine
from lightning_diffusion.diffusion.randomness import ExampleRandom
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.osufusion import judging
from lightning_diffusion.recipes.osufusion.audio import BINS, read_audio, require_osu_libraries, spectrogram
from lightning_diffusion.recipes.osufusion.data.dataset import find_entries
from lightning_diffusion.recipes.osufusion.datamodule import OsuFusionData
from lightning_diffusion.recipes.osufusion.mapset import write_mapset
from lightning_diffusion.recipes.osufusion.network import LEVELS, UNet1D
from lightning_diffusion.recipes.osufusion.objectives import Diffusion, Flow
from lightning_diffusion.recipes.osufusion.plots import plot
from lightning_diffusion.recipes.osufusion.sampling import OsuFusionSampling
from lightning_diffusion.recipes.osufusion.windows import blended
from lightning_diffusion.training.adapters import add_adapters, merge_adapters, write_peft_adapter
from lightning_diffusion.training.exports import write_safetensors
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.samples import SampleRequest
from lightning_diffusion.training.weights import load_part

# What settings left at None become, unless there is a pretrained model to follow.
SMALL = {"width": 24, "depth": 1, "heads": 2, "head_width": 16, "attention_from": 3, "objective": "flow"}

_ADAPTED = ("to_q", "to_kv", "conv1", "conv2")
_FRAMES_AT_ONCE = 16_384


class OsuFusionModule(DiffusionModule):
    """Denoises a map's six signals, given its song. docs/osufusion.md describes every argument."""

    sampling_type = OsuFusionSampling
    architecture_keys = (*SMALL, "adapter", "rank", "alpha", "pretrained_digest")
    free_keys = ("pretrained", "fixed_length")
    always_autocast = True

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
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        if (adapter == "none") != (pretrained is None) and not (only_measuring() and width and not pretrained):
            raise UserError(
                "model.adapter and model.pretrained go together: an adapter needs a trained base. "
                "To train all of a model's weights further, use init_from."
            )
        base = _load_base(pretrained, pretrained_digest) if pretrained else None
        for key, default in SMALL.items():
            if base and self.hparams[key] not in (None, base.hparams[key]):
                raise UserError(
                    f"model.{key}={self.hparams[key]}, but {pretrained} has {base.hparams[key]}. Set it to null."
                )
            if self.hparams[key] is None:
                self.hparams[key] = base.hparams[key] if base else default
        self.hparams.update(alpha=alpha or float(rank), pretrained_digest=base and weights_digest(base.model))
        self.objective = Diffusion() if self.hparams["objective"] == "diffusion" else Flow()
        self.model = base.model.train() if base else UNet1D(*(self.hparams[key] for key in list(SMALL)[:-1]))
        if adapter != "none":
            add_adapters(self.model, _ADAPTED, rank, self.hparams["alpha"], adapter == "dora", "model.adapter")

    def blocks(self) -> Iterable[nn.Module]:
        return self.model.levels()

    def has_fixed_shapes(self) -> bool:
        return self.hparams["fixed_length"]

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        losses: list[Tensor] = []
        done = 0
        while f"{len(losses)}/signal" in batch:
            clean, audio, context = (batch[f"{len(losses)}/{name}"] for name in ("signal", "audio", "context"))
            random, done = ExampleRandom(batch.keys[done : done + len(clean)]), done + len(clean)
            noisy, target, time = self.objective.example(
                clean, random.normal("noise", *clean.shape[1:]), random.uniform("time")
            )
            dropped = random.uniform("context dropout") < self.hparams["context_dropout"]
            losses.append((self.model(noisy, audio, time, context, dropped) - target).square().mean((1, 2)))
        return {"loss": torch.cat(losses)}

    # Sampling.

    @torch.no_grad()
    def generate(
        self,
        features: np.ndarray,
        context: np.ndarray,
        seed: int,
        sampling: OsuFusionSampling,
        at_once: int | None = None,
    ) -> np.ndarray:
        """The signal, (6, frames), for a spectrogram of any length. `at_once` windows share a pass."""
        audio, wanted = torch.from_numpy(features), torch.from_numpy(context).to(self.device)
        copies, at_once = 1 + (sampling.guidance != 1), at_once or self.sample_batch_size(sampling)

        def predict(x: Tensor, time: float) -> Tensor:
            def on_windows(windows: Tensor, heard: Tensor) -> Tensor:
                count = copies * len(windows)
                dropped = torch.arange(count, device=self.device) >= len(windows)
                output = self.model(
                    windows.repeat(copies, 1, 1), heard, x.new_full((count,), time), wanted.expand(count, -1), dropped
                )
                return (
                    output
                    if copies == 1
                    else combine(output[: len(windows)], output[len(windows) :], sampling.guidance)
                )

            return blended(on_windows, x, audio, sampling.window, at_once)

        random = ExampleRandom.for_seeds([seed], self.device)
        noise = random.normal("noise", features.shape[1], 6)[0].T
        steps = sampling.steps or self.objective.steps
        if isinstance(self.objective, Flow):
            return self.objective.sample(predict, noise, steps, sampling.mu, sampling.solver).cpu().numpy()
        return self.objective.sample(predict, noise, steps).cpu().numpy()

    def sample_batch_size(self, sampling: OsuFusionSampling) -> int:
        return max(1, _FRAMES_AT_ONCE // sampling.window)

    def write_samples(self, request: SampleRequest, sampling: OsuFusionSampling) -> None:
        require_osu_libraries()
        write_mapset(
            lambda features, seed: self.generate(features, sampling.context, seed, sampling, request.batch_size),
            request,
            sampling,
        )

    def load_decoder(self) -> None:
        audio = self.sampling().audio
        self._preview_song = None if audio is None else spectrogram(read_audio(audio))

    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor | float]:
        train, held_out = cast(Any, self.trainer).datamodule.entries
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
        skip = self.config.get("data", {}).get("skip_unreadable", False)
        entries = find_entries(reference, skip, "reference") if reference else self.own_data(OsuFusionData).entries[1]
        if not entries:
            raise UserError("This checkpoint has no held-out songs. Give reference=<folder from `prepare`>.")
        return judging.judge_songs(partial(self.generate, sampling=sampling), entries, seeds)

    # Exports.

    def exporters(self) -> dict[str, Callable[[Path], None]]:
        formats = {**super().exporters(), "merged": self._export_merged}
        if self.hparams["adapter"] != "none":
            formats["peft"] = lambda out: write_peft_adapter(self.model, out)
        return formats

    def _export_merged(self, out: Path) -> None:
        network, config = deepcopy(self.model), self.stored_config()
        merge_adapters(network)
        model = {**config["model"], "adapter": "none", "pretrained": None, "pretrained_digest": None}
        write_safetensors(out, network.state_dict(prefix="model."), {**config, "model": model})


def _load_base(path: str, digest: str | None) -> OsuFusionModule:
    """An adapter's checkpoint leaves the base out, so it must find exactly the weights that it was trained on."""
    base = load_part(Path(path), "model.pretrained", OsuFusionModule, "an OsuFusion model")
    if base.hparams["adapter"] != "none":
        raise UserError(f"model.pretrained={path} is not a whole OsuFusion model. Merge an adapter with format=merged.")
    if digest not in (None, weights_digest(base.model)):
        raise UserError(f"model.pretrained={path} has other weights than this adapter was trained on.")
    return base
