"""`sample` with several checkpoints, strengths or prompts: every combination at every seed, side by side."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_diffusion.checkpoint.folder import find_checkpoint, pinned
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.checkpoint_names import labels_of
from lightning_diffusion.commands.inference import InferenceDevice
from lightning_diffusion.commands.model_choice import announce_sampling, load_chosen, sampling_options
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.sample_axes import Axes
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.verbs import SampleConfig
from lightning_diffusion.data.captioned.prompt_file import report_unused
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import save_png
from lightning_diffusion.models.adapters.lora import set_strength
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.comparison_page import Column, Row, check_page_replaceable, write_comparison
from lightning_diffusion.sampling.files import SampleRequest, check_replaceable, keep_other_prompts
from lightning_diffusion.sampling.images import ImageGenerator
from lightning_diffusion.sampling.npz_batches import names_a_batch
from lightning_diffusion.training.defaults import ADAPTER_KEYS
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stored_models import StoredModel, read_stored, reload_weights

log = logging.getLogger(__name__)

MAX_PICTURES = 4096
_USUAL_PROMPTS = 4  # How many of the run's preview prompts are used if none are given.
_SHOWN_KEYS = ("pretrained", "autoencoder", "resolution", "clip_skip", "max_tokens", "quantize")


class _Request(NamedTuple):
    """A prompt, and the seeds at which it is drawn."""

    title: str
    sampling: Any
    seeds: list[int]


def compare(axes: Axes, config: SampleConfig, seeds: Sequence[int], runtime: InferenceDevice) -> None:
    options = {key: value for key, value in config.options.items() if key != "prompts" or not axes.prompts}
    if config.subdirs or not config.decode or names_a_batch(config.out):
        raise UserError("A comparison is a folder of pictures, so leave out subdirs, decode and an .npz file as out=.")
    paths = ranks.gather([find_checkpoint(path, "checkpoint") for path in axes.checkpoints])[0]
    strengths: Sequence[float | None] = axes.strengths or [None]
    check_page_replaceable(config.out)
    rows: list[Row] = []
    settings: list[dict[str, str]] = []
    module, setup, requests = None, None, list[_Request]()
    bases: set[str] = set()  # The data and settings under which the rows' validation losses were measured.
    with pinned(paths) as held, progress_bar("Sampling", None) as bar:
        for original, path, name in zip(paths, held, labels_of(paths), strict=True):
            stored = read_stored(path, "checkpoint")
            if module is not None and _setup(stored) == setup:
                reload_weights(module, stored, config.weights, config.ema_length)
            else:
                module, setup = None, _setup(stored)
                gc.collect()
                module = _image_model(path, config, axes.strengths)
                # Every model gets the first one's prompts, but keeps its own steps and guidance.
                requests = _requests(module, axes, options, seeds, [one.title for one in requests])
                bar.total = _count(len(paths) * len(strengths), requests)
                announce_sampling(module, requests[0].sampling)
                module.prepare_sampling([one.sampling for one in requests], runtime.device)
                runtime.place(module)
                module.check_sampling()
            for strength in strengths:
                parts = [name] if len(paths) > 1 else []
                if len(strengths) > 1:
                    parts.append(f"strength-{strength or 0:g}")
                if strength is not None:
                    set_strength(module, strength)
                    module.run.choices["lora_scale"] = strength
                files = list(_draw(module, requests, config.out.joinpath(*parts), config.batch_size, bar))
                rows.append(Row(name, stored.step, strength, _validation_loss(original, stored.step, config), files))
                bases.update([] if rows[-1].loss is None else [_basis_of_loss(stored)])
                settings.append(_settings(module, requests[0].sampling))
    if differing := [key for key in settings[0] if any(own.get(key) != settings[0][key] for own in settings)]:
        log.warning("Each run has its own %s, so more than the weights differs between the rows.", ", ".join(differing))
        rows = [
            row._replace(settings=[f"{key}={own[key]}" for key in differing if key in own])
            for row, own in zip(rows, settings, strict=True)
        ]
    if ranks.rank() == 0:
        columns = [Column(one.title, seed) for one in requests for seed in one.seeds]
        write_comparison(config.out, rows, columns, losses_compare=len(bases) == 1)
    log.info("Wrote %s pictures to %s. Open its index.html or grid.png.", f"{len(rows) * len(files):,}", config.out)


def _image_model(path: Path, config: SampleConfig, strengths: Sequence[float]) -> Any:
    module = load_chosen(path, config)
    if not isinstance(module, ImageGenerator):
        raise UserError("Only recipes that make pictures take several checkpoints or strengths, or a file of prompts.")
    refuse_inside_data(config.out, "out", module.run.config)
    for strength in strengths[:1]:  # A model without adapters is refused before its base is read.
        set_strength(module, strength)
    return module


def _requests(module: Any, axes: Axes, options: Config, seeds: Sequence[int], earlier: list[str]) -> list[_Request]:
    usual = sampling_options(module, options, "sample")
    if not hasattr(usual, "prompts"):
        if axes.prompts:
            raise UserError("prompts does not apply to this model, which takes no text.")
        return [_Request("", usual, list(seeds))]
    if not axes.prompts:
        own = usual.prompts if options.get("prompts") else usual.prompts[:_USUAL_PROMPTS]
        prompts = earlier or (own if usual.prompt is None else [usual.prompt]) or [""]
        return [_Request(prompt, replace(usual, prompt=prompt), list(seeds)) for prompt in prompts]
    requests = []
    report_unused(axes.prompts)
    for line in axes.prompts:
        try:
            own = module.suitable_options(line.options)
            sampling = sampling_options(module, {**options, **own, "prompt": line.text}, "sample")
        except UserError as error:
            raise UserError(f"{line.place}: {error}") from error
        requests.append(_Request(line.text, sampling, [(line.seed or 0) + seed for seed in seeds]))
    return requests


def _settings(module: DiffusionModule, sampling: Any) -> dict[str, str]:
    """Returns the settings that affect a row's images, other than its weights and the prompts."""
    options = {key: value for key, value in vars(sampling).items() if key not in ("prompt", "prompts")}
    own = {f"model.{key}": module.hparams[key] for key in _SHOWN_KEYS if key in module.hparams}
    return {**{key: str(value) for key, value in options.items()}, **{k: Path(str(v)).name for k, v in own.items()}}


def _count(rows: int, requests: Sequence[_Request]) -> int:
    if (count := rows * sum(len(one.seeds) for one in requests)) > MAX_PICTURES:
        raise UserError(f"That is {count:,} pictures, and a comparison holds {MAX_PICTURES:,}. Give fewer seeds.")
    return count


def _draw(module: Any, requests: Sequence[_Request], out: Path, size: int | None, bar: Any) -> Iterator[Path]:
    for number, (_, sampling, seeds) in enumerate(requests, 1):
        folder = out / f"prompt-{number:02d}" if len(requests) > 1 else out
        files = {seed: folder / f"{seed:06d}.png" for seed in seeds}
        keep_other_prompts(SampleRequest(folder, seeds), dict.fromkeys(seeds, getattr(sampling, "prompt", None)).get)
        check_replaceable(files.values())
        for batch, count in ranks.split_batches(seeds, size or module.sample_batch_size(sampling)):
            for seed, picture in zip(batch[:count], module.pictures(batch, sampling), strict=False):
                save_png(picture, files[seed], module.describe(seed, sampling))
        ranks.barrier()  # The first rank reads every rank's files.
        bar.update(len(seeds))
        yield from files.values()


def _setup(stored: StoredModel) -> list[Any]:
    return [stored.config.model, stored.config.sample, stored.contents, stored.has_foreign_names]


def _basis_of_loss(stored: StoredModel) -> str:
    """Returns all that a validation loss depends on, apart from the trained weights."""
    keys = [key for key in stored.identity if key.startswith("model.") or key == "seed"]
    ignored = [f"model.{key}" for key in ("adapter", *ADAPTER_KEYS)]
    settings = {key: stored.identity[key] for key in sorted(keys) if key not in ignored}
    return str([stored.validation or stored.identity.get("data.root"), settings, stored.contents])


def _validation_loss(path: Path, step: int, config: SampleConfig) -> float | None:
    """Returns the validation loss that the checkpoint's run logged at its step for these weights, if any."""
    folder = path.absolute().parent
    metrics = RunFolder(folder.parent).metrics
    if folder.name not in ("checkpoints", "best") or not metrics.path.is_file() or config.ema_length:
        return None
    line = next((line for line in metrics.lines() if line["step"] == step), {})
    return line.get("val/loss_ema" if config.weights == "ema" and "val/loss_ema" in line else "val/loss")
