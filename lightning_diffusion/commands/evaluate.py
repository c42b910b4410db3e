"""`evaluate`: a model's samples or stored images against real ones, or a recipe's own scores."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from lightning_diffusion.commands.checkpoint_names import checkpoints_named
from lightning_diffusion.commands.inference import InferenceDevice, inference
from lightning_diffusion.commands.model_choice import load_chosen, sampling_options
from lightning_diffusion.commands.protected_paths import refuse_inside_data
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.seeds import parse_seeds
from lightning_diffusion.config.verbs import EvaluateConfig
from lightning_diffusion.data.labelled.image_files import Checking, ImageFiles
from lightning_diffusion.data.labelled.image_folder import common_side, images_among
from lightning_diffusion.data.labelled.source import LabelledDataset
from lightning_diffusion.data.pictures import PictureFile
from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.files.folders import names_under
from lightning_diffusion.metrics.protocols import protocol_of
from lightning_diffusion.metrics.scorer import RECONSTRUCTIONS, Draw, Scorer
from lightning_diffusion.metrics.statistics import Statistics
from lightning_diffusion.sampling.images import ImageGenerator
from lightning_diffusion.sampling.npz_batches import SampleBatch, names_a_batch
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.module import DiffusionModule

log = logging.getLogger(__name__)


@dataclass
class Subject:
    """The images that are being scored, their reference, and the details that describe them in the result."""

    draw: Draw
    items: Sequence[int]
    side: int
    reference: Path | LabelledDataset
    details: dict[str, Any]
    batch_size: int = 64


def run(composed: Composed) -> dict[str, Any] | None:
    """Runs the evaluation. Returns the result on rank 0, and None on the other ranks."""
    request = EvaluateConfig.parse(composed)
    if (request.checkpoint is None) == (request.images is None):
        raise UserError("Give either checkpoint= (to sample from) or images= (a folder of pictures).")
    for key, path in (("out", request.out), ("save_statistics", request.save_statistics)):
        if path and path.exists() and not _is_replaceable(path, key):
            raise UserError(f"{key}={path} exists and is not an earlier result. Choose another file name.")
        if path and path.exists():
            log.info("Replacing the earlier result in %s.", path)
    if request.reference and not request.reference.exists():
        raise UserError(f"reference={request.reference} does not exist.")

    with inference(request.trainer) as runtime:
        if request.checkpoint:
            result = _model(checkpoints_named(request.checkpoint)[0], request, runtime)
        else:
            result = _scores(_stored_pictures(request), request, runtime)
    if not is_first_process():
        return None
    text = json.dumps(result, indent=2, default=str)
    if not composed.quiet:
        print(text)
    if request.out:
        write_text(request.out, text + "\n")
    return json.loads(text)


def _scores(subject: Subject, request: EvaluateConfig, runtime: InferenceDevice) -> dict[str, Any]:
    if len(subject.items) < 2:
        raise UserError("A distance needs at least 2 images. Give more seeds or images.")
    batch_size = request.batch_size or subject.batch_size
    scorer = Scorer(
        request,
        subject.reference,
        subject.side,
        runtime.device,
        batch_size,
        request.data.skip_unreadable,
        complete=True,
    )
    scores = scorer.score(subject.draw, subject.items)
    if len(subject.items) < 10_000:
        log.info("A Fréchet distance from few images is biased upwards: compare it only at equal counts.")
    if request.save_statistics and is_first_process():
        scorer.reference.save(request.save_statistics)
    counts = {"count": len(subject.items), "reference_count": scorer.reference.count}
    reference = str(request.reference or "the training data")
    if scorer.reference_kind == RECONSTRUCTIONS:
        reference += ", as the autoencoder reconstructs it"
    about: dict[str, Any] = {
        "reference": reference,
        "reference_kind": scorer.reference_kind,
        "reference_hash": scorer.reference_hash,
    }
    about["protocol"] = protocol_of(scorer, len(subject.items))
    return {**scores, **counts, "features": scorer.extractor.identity, **subject.details, **about}


def _is_replaceable(path: Path, key: str) -> bool:
    try:
        if not path.stat().st_size:
            return path.is_file()
        if key == "out":
            return {"count", "reference"} <= set(json.loads(path.read_bytes()))
        return Statistics.load(path).extractor is not None
    except (OSError, ValueError, TypeError, UserError):
        return False


def _stored_pictures(request: EvaluateConfig) -> Subject:
    for key in [*request.options, *(["ema_length"] if request.ema_length else [])]:
        raise UserError(f"Unknown key {key}, or one that applies only with checkpoint=. See `evaluate --help`.")
    if request.reference is None:
        raise UserError("reference is required with images=. Give a folder of real pictures, or an .npz file.")
    if request.images and names_a_batch(request.images) and request.images.exists():
        batch = SampleBatch(request.images)
        if request.data.resolution not in (None, batch.side):
            raise UserError(
                f"data.resolution={request.data.resolution}, but {batch.path} has {batch.side} px. Leave it out."
            )
        details = {"images": str(batch.path), "resolution": batch.side}
        return Subject(batch.read, range(len(batch)), batch.side, request.reference, details)
    names = images_among(names_under(request.images)) if request.images and request.images.is_dir() else []
    if not request.images or not (pictures := list(map(PictureFile, names))):
        raise UserError(f"images={request.images} is not a folder with images in it, or an .npz file.")
    side = request.data.resolution or common_side(pictures) or 256
    files = ImageFiles(
        request.images, "train", pictures, [-1] * len(pictures), side, Checking(request.data.skip_unreadable)
    )
    # Shuffled, because the kernel distance uses the first 10,000 and folders are sorted by class.
    order = shuffled(0, "reference", len(files)).tolist()
    details = {"images": str(request.images), "resolution": side}
    return Subject(lambda batch: torch.from_numpy(files.read_many(batch)), order, side, request.reference, details)


def _model(checkpoint: Path, request: EvaluateConfig, runtime: InferenceDevice) -> dict[str, Any]:
    module = load_chosen(checkpoint, request)
    for key, path in (("out", request.out), ("save_statistics", request.save_statistics)):
        if path:
            refuse_inside_data(path, key, module.run.config)
    sampling = sampling_options(module, request.options, "evaluate")
    measure = _own_scores(module, request, sampling, runtime.device)
    usual_seeds = "0" if measure and isinstance(module, ImageGenerator) else module.evaluation_seeds
    named_seeds = usual_seeds if request.seeds is None else request.seeds
    seeds = parse_seeds(named_seeds)
    runtime.place(module)
    details = {"checkpoint": str(checkpoint), "step": module.progress.step, "sampling": asdict(sampling)}
    details |= module.run.choices
    details |= {"seeds": str(named_seeds), "sampling_precision": runtime.precision.precision}
    if measure:
        if request.save_statistics or request.data.resolution or request.metrics:
            raise UserError(
                "save_statistics, metrics and data.resolution apply only to a Fréchet distance between pictures."
            )
        details["protocol"] = {"name": None, "followed": False, "departures": ["this project's own score"]}
        return {**measure(seeds), **details, "reference": str(request.reference or "the held-out data")}
    assert isinstance(module, ImageGenerator)
    module.run.config = module.run.config.with_section("sample", request.options)  # They may change the images' size.
    side = module.picture_side()
    if request.data.resolution not in (None, side):
        raise UserError(f"data.resolution={request.data.resolution}, but this model draws {side} px. Leave it out.")
    if hasattr(module, "sampling_record"):
        details |= cast(Any, module).sampling_record(sampling)
    subject = Subject(
        lambda batch: module.pictures(batch, sampling),
        seeds,
        side,
        request.reference or _training_data(module, side, request.data.skip_unreadable),
        {**details, "resolution": side},
        module.sample_batch_size(sampling),
    )
    return _scores(subject, request, runtime)


def _own_scores(
    module: DiffusionModule, request: EvaluateConfig, sampling: Any, device: torch.device
) -> Callable[[Sequence[int]], dict[str, Any]] | None:
    """Prepares sampling. Returns the function of the seeds that scores the model, unless a Fréchet distance does."""
    if request.data.skip_unreadable:
        module.run.config = module.run.config.with_section("data", {"skip_unreadable": True})
    if hasattr(module, "own_scores") and (own := cast(Any, module).own_scores(request.reference, sampling, device)):
        return own
    module.prepare_sampling([sampling], device)
    return None if isinstance(module, ImageGenerator) else partial(module.measure, request.reference, sampling)


def _training_data(module: DiffusionModule, side: int, skip_unreadable: bool) -> LabelledDataset:
    section = module.run.config.data
    if section.class_path is None:
        raise UserError("This checkpoint does not record its training data. Give reference=<folder or .npz>.")
    skipping = {"skip_unreadable": True} if skip_unreadable else {}
    # A pretrained base decides the images' resolution, unless that was given.
    follows_base = "buckets" in section or "pretrained" in module.hparams
    trained = {"resolution": section.get("resolution") or module.hparams.resolution} if follows_base else {}
    module.run.reopen_data(DiffusionData, **skipping, **trained)  # It refuses data that has changed.
    data = build({**section, **skipping, "resolution": side}, DiffusionData, "data")
    try:
        return data.reference(module.hparams.get("autoencoder"))
    except UserError as error:
        raise UserError(f"The run's training data cannot be the reference, so give reference=. {error}") from error
