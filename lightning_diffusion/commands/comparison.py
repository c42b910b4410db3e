"""`sample` with several checkpoints, strengths or prompts: every combination at every seed, side by side."""

import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lightning_diffusion.checkpoint.folder import find_checkpoint, pinned
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.commands.checkpoint_names import labels_of
from lightning_diffusion.commands.comparison_scores import Judge, can_be_scored
from lightning_diffusion.commands.inference import InferenceDevice
from lightning_diffusion.commands.model_choice import announce_sampling, load_chosen, sampling_options
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.commands.sample_axes import Axes
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import Config
from lightning_diffusion.config.verbs import SampleConfig
from lightning_diffusion.data.captioned.captions import mentions
from lightning_diffusion.data.captioned.prompt_file import report_unused
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.images import save_png
from lightning_diffusion.models.adapters.lora import set_strength
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.progress import progress_bar
from lightning_diffusion.sampling.comparison_page import Advice, Column, Row, check_page_replaceable, write_comparison
from lightning_diffusion.sampling.files import SampleRequest, check_replaceable, keep_other_prompts
from lightning_diffusion.sampling.images import ImageGenerator
from lightning_diffusion.sampling.npz_batches import names_a_batch
from lightning_diffusion.training.defaults import ADAPTER_KEYS
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.stored_models import StoredModel, read_stored, reload_weights
from lightning_diffusion.training.weights import load_weights, stored_state

log = logging.getLogger(__name__)

MAX_PICTURES = 4096
_USUAL_PROMPTS = 4  # How many of the run's preview prompts are used if none are given.
_SCORED_SEEDS = {True: 2, False: 32}  # for each prompt, and for a model without prompts
_NEUTRAL_PROMPT = "a street in a small town, with people and cars"
_BASE = "base"
_SHOWN_KEYS = ("pretrained", "autoencoder", "resolution", "clip_skip", "max_tokens", "quantize")


class _Request(NamedTuple):
    """A prompt, and the seeds at which it is drawn."""

    title: str
    sampling: Any
    seeds: list[int]
    is_subject: bool = True  # whether it asks for what was trained


def compare(axes: Axes, config: SampleConfig, seeds: Sequence[int], runtime: InferenceDevice) -> None:
    """Draws and writes the comparison. Without `seeds`, it takes as many as it needs."""
    if config.subdirs or not config.decode or names_a_batch(config.out):
        raise UserError("A comparison is a folder of pictures, so leave out subdirs, decode and an .npz file as out=.")
    paths = ranks.gather([find_checkpoint(path, "checkpoint") for path in axes.checkpoints])[0]
    check_page_replaceable(config.out)
    with pinned(paths) as held:
        comparison = _Comparison(axes, config, seeds, runtime, held)
        comparison.draw(paths)
        advice = comparison.advice()
    rows = comparison.rows
    if ranks.rank() == 0:
        columns = [Column(one.title, seed) for one in comparison.requests for seed in one.seeds]
        write_comparison(config.out, rows, columns, len(comparison.bases) == 1, advice)
    count = sum(len(row.files) for row in rows)
    log.info("Wrote %s pictures to %s. Open its index.html or grid.png.", f"{count:,}", config.out)
    if advice:
        first = "" if advice.recommended is None else f"Try {rows[advice.recommended].title} first. "
        log.info("%s%s", first, advice.reason)


class _Comparison:
    """The rows of a comparison. Checkpoints with the same settings share one loaded model."""

    def __init__(
        self, axes: Axes, config: SampleConfig, seeds: Sequence[int], runtime: InferenceDevice, held: Sequence[Path]
    ) -> None:
        self.axes, self.config, self.seeds, self.runtime = axes, config, seeds, runtime
        strengths: Sequence[float | None] = axes.strengths
        self.choices = [(path, strength) for path in held for strength in strengths or [None]]  # for each row
        self.rows: list[Row] = []
        self.requests: list[_Request] = []
        self.bases: set[str] = set()  # The data and settings under which the rows' validation losses were measured.
        self.module: Any = None
        self.judge: Judge | None = None
        self._path: Path | None = None
        self._setup: list[Any] = []

    def draw(self, originals: Sequence[Path]) -> None:
        config, settings, per_file = self.config, [], len(self.choices) // len(originals)
        names = labels_of(originals)
        self._restore(0)
        with progress_bar("Sampling", _count(len(self.choices) + bool(self.judge), self.requests)) as bar:
            for number, (_, strength) in enumerate(self.choices):
                module, stored, place = self._restore(number), self._stored, number // per_file
                parts = [names[place]] if len(originals) > 1 else []
                if per_file > 1:
                    parts.append(f"strength-{strength or 0:g}")
                files = list(_draw(module, self.requests, config.out.joinpath(*parts), config.batch_size, bar))
                loss = _validation_loss(originals[place], stored.step, config)
                self.rows.append(Row(names[place], stored.step, strength, loss, files))
                self.bases.update([] if loss is None else [_basis_of_loss(stored)])
                settings.append(_settings(module, self.requests[0].sampling))
            if differing := [key for key in settings[0] if any(own.get(key) != settings[0][key] for own in settings)]:
                log.warning(
                    "Each run has its own %s, so more than the weights differs between the rows.", ", ".join(differing)
                )
                self.rows = [
                    row._replace(settings=[f"{key}={own[key]}" for key in differing if key in own])
                    for row, own in zip(self.rows, settings, strict=True)
                ]
            if self.judge:
                files = list(_draw(self._base(), self.requests, config.out / _BASE, config.batch_size, bar))
                self.rows.insert(0, Row(_BASE, 0, None, None, files))

    def advice(self) -> Advice | None:
        if self.judge is None:
            return None
        ends = pairwise(accumulate((len(one.seeds) for one in self.requests), initial=0))
        columns = [(one, range(*own)) for one, own in zip(self.requests, ends, strict=True)]
        subject = [own for one, own in columns if one.is_subject]
        others = [own for one, own in columns if not one.is_subject] or subject
        return self.judge.advice(
            [row.files for row in self.rows], (subject, others), lambda row: self._restore(row - 1)
        )

    def _restore(self, row: int) -> Any:
        """Returns the module with the weights and the strength of one of `choices`."""
        (path, strength), config = self.choices[row], self.config
        if path != self._path:
            self._path, self._stored = path, read_stored(path, "checkpoint")
            if self.module is not None and _setup(self._stored) == self._setup:
                reload_weights(self.module, self._stored, config.weights, config.ema_length)
            else:
                self._load(path)
        if strength is not None:
            set_strength(self.module, strength)
            self.module.run.choices["lora_scale"] = strength
        elif self.module.run.choices.pop("lora_scale", None) is not None:
            set_strength(self.module, 1.0)
        return self.module

    def _base(self) -> Any:
        """Returns the module as it was before training."""
        if self.module.adapter:
            set_strength(self.module, 0.0)
            self.module.run.choices["lora_scale"] = 0.0
        else:
            load_weights(
                self.module, stored_state(build(self.module.run.config.model, DiffusionModule, "model")), _BASE
            )
            self._path = None
        return self.module

    def _load(self, path: Path) -> None:
        is_first, self.module, self._setup = self.module is None, None, _setup(self._stored)
        gc.collect()
        module = _image_model(path, self.config, self.axes.strengths)
        options = {
            key: value for key, value in self.config.options.items() if key != "prompts" or not self.axes.prompts
        }
        # Every model gets the first one's prompts, but keeps its own steps and guidance.
        titles = [one.title for one in self.requests]
        self.requests = _requests(module, self.axes, options, self.seeds or [0], titles)
        _count(len(self.choices), self.requests)
        self.judge = self._judge(module) if is_first else self.judge
        if self.judge:
            seeds = self.seeds or range(_SCORED_SEEDS[hasattr(self.requests[0].sampling, "prompt")])
            self.requests = _for_scoring(module, _requests(module, self.axes, options, seeds, titles), seeds)
        announce_sampling(module, self.requests[0].sampling)
        module.prepare_sampling([one.sampling for one in self.requests], self.runtime.device)
        self.module = self.runtime.place(module)
        module.check_sampling()

    def _judge(self, module: Any) -> Judge | None:
        paths, wanted = list(dict.fromkeys(path for path, _ in self.choices)), self.config.scores
        if wanted is False or (wanted == "auto" and not (len(paths) > 1 and can_be_scored(module))):
            return None
        try:
            others = (read_stored(path, "checkpoint") for path in paths[1:])
            if any(_run_of(other) != _run_of(self._stored) for other in others):
                raise UserError("The scores compare the checkpoints of one run, and these differ in their settings.")
            return Judge(module, self.config.dinov2_model, self.runtime)
        except UserError as error:
            if wanted is True:
                raise
            log.info("The comparison has no scores. %s", error)
            return None


def _run_of(stored: StoredModel) -> list[Any]:
    return [stored.config.model, stored.contents, stored.identity.get("data.root")]


def _for_scoring(module: Any, requests: list[_Request], seeds: Sequence[int]) -> list[_Request]:
    """Marks the prompts that do not ask for the subject, and adds one if there is none, to measure drift."""
    if not hasattr(sampling := requests[0].sampling, "prompt"):
        return requests
    trigger = module.run.config.data.get("trigger")
    if not (trigger and any(mentions(one.title, trigger) for one in requests)):
        trigger = None
    marked = [
        one._replace(is_subject=mentions(one.title, trigger) if trigger else one.title != _NEUTRAL_PROMPT)
        for one in requests
    ]
    if all(one.is_subject for one in marked):
        marked.append(_Request(_NEUTRAL_PROMPT, replace(sampling, prompt=_NEUTRAL_PROMPT), list(seeds), False))
    return marked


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
    for number, (_, sampling, seeds, _) in enumerate(requests, 1):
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
