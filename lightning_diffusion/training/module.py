"""The base module. A recipe says how a batch becomes a loss and a request becomes samples; this does the rest."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diffusion.checkpoint.format import header, read_checkpoint
from lightning_diffusion.checkpoint.migrate import upgrade_checkpoint
from lightning_diffusion.checkpoint.sharded import read_whole
from lightning_diffusion.config.build import checked
from lightning_diffusion.data.history import History
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError
from lightning_diffusion.models.frozen_base import FrozenBase
from lightning_diffusion.runtime.sharding import for_saving, total_norm
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.training import lightning_internals as internals
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.defaults import RecipeDefaults
from lightning_diffusion.training.exporting import Exporters, write_export
from lightning_diffusion.training.loaders import as_batch
from lightning_diffusion.training.loss_log import DivergedError
from lightning_diffusion.training.optimization import keeps_an_average, optimizers_average, parameter_groups
from lightning_diffusion.training.run import Run
from lightning_diffusion.training.stepping import Progress, Stepping
from lightning_diffusion.training.weights import check_weights, evaluating, stored_state, trainable_parameters


@dataclass(frozen=True)
class MemorySavings:
    """The `model.*` settings with which `plan fit=true` may save memory."""

    free: Mapping[str, Any] = field(default_factory=dict)  # at no cost
    slow: Mapping[str, Any] = field(default_factory=dict)  # at some cost in time
    bf16_weights: bool = False  # whether it may also choose trainer.precision=bf16-true


class DiffusionModule(LightningModule, ABC):
    """The base class of every recipe. Subclasses keep their network in `model`, and all arguments in `hparams`."""

    # The dataclass of this recipe's sampling options.
    sampling_type: ClassVar[type[Any]]
    defaults: ClassVar[RecipeDefaults] = RecipeDefaults()
    # Arguments that must agree for one module's weights to make sense in another.
    architecture_keys: tuple[str, ...] = ()

    # The seeds that `sample` and `evaluate` take when given none.
    sample_seeds: ClassVar[str] = "0"
    evaluation_seeds: ClassVar[str] = "0"
    # The sampling options that `sample` prints even at their defaults.
    announced_options: tuple[str, ...] = ("steps", "solver", "guidance", "width", "height")

    # Arguments that do not shape the weights, and so may change on resuming.
    free_keys: ClassVar[tuple[str, ...]] = ()
    # For some arguments, those that the constructor works out from them and stores.
    derived_keys: ClassVar[Mapping[str, Sequence[str]]] = {}
    # Arguments that complete a `pretrained` that is one file, and so go when a folder or a hub id replaces it.
    single_file_keys: ClassVar[tuple[str, ...]] = ()
    # Prefixes of weights that only help to train the others. `init_from` does without them, or leaves them behind.
    training_only: ClassVar[tuple[str, ...]] = ()
    # Arguments that name what only training reads, and that an export therefore leaves out.
    unexported_keys: ClassVar[tuple[str, ...]] = ()
    # The `data.*` keys that sampling or scoring needs, and that an export therefore keeps.
    exported_data_keys: ClassVar[tuple[str, ...]] = ()
    # Linear layers of the blocks stay out of fp8 if their name contains one of these.
    fp8_excluded: ClassVar[tuple[str, ...]] = ("lora_",)
    # Whether sampling runs every layer under autocast, so that a GPU may hold the weights in 16 bits to begin with.
    always_autocast: ClassVar[bool] = False
    # Whether `export` may choose the weights' type and leave out the metadata.
    takes_export_options: ClassVar[bool] = False
    memory_savings: ClassVar[MemorySavings] = MemorySavings()

    # What `loss` and `preview` may log, as train/<name> and val/<name>. Higher scores are better.
    logged_terms: ClassVar[tuple[str, ...]] = ()
    preview_scores: ClassVar[tuple[str, ...]] = ()
    # What the tensors are called if a user's own DataLoader gives them as a tuple.
    batch_names: ClassVar[tuple[str, ...]] = ()
    float_batch_name: str | None = None  # what that DataLoader's `pixels` are if they are floats; None refuses those

    model: nn.Module
    hparams: Any
    frozen_base: FrozenBase | None = None  # if only adapters are trained
    # Learning rates that override `optimizer.lr`, by prefix of the weights' names.
    learning_rates: Mapping[str, float] = MappingProxyType({})
    # The units of activation checkpointing, if they are not `blocks()`.
    checkpointed_blocks: Sequence[nn.Module] = ()
    fixed_shapes = True  # whether all training batches have one shape, on which the compiler may then specialise
    needs_max_steps = False  # whether a schedule of its own takes its length from `trainer.max_steps`

    def __init__(self) -> None:
        super().__init__()
        self.run, self.stepping = Run(), Stepping()

    @property
    def progress(self) -> Progress:
        return self.stepping.progress

    # What a recipe provides.

    @abstractmethod
    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """Returns float32 `loss` and other terms to log, one value per example. Randomness must be `batch.random`'s."""

    @abstractmethod
    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        """Writes the files for the `sample` verb."""

    @abstractmethod
    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor | float]:
        """Returns uint8 images from fixed seeds by name, and scores to log as `val/<name>`. Every rank calls this."""

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        """Uses as much memory as sampling `count` at once does, in as few steps as possible, for `plan` to measure."""

    def measure(self, reference: Path | None, sampling: Any, seeds: Sequence[int]) -> dict[str, Any]:
        """Returns scores on the held-out examples, or on the dataset `reference`, for the `evaluate` verb."""
        raise UserError("This recipe has no scores of its own.")

    def blocks(self) -> Iterable[nn.Module]:
        """Returns the repeated blocks: the units of sharding, compilation, fp8 and activation checkpointing."""
        return [self.model]

    def sample_batch_size(self, sampling: Any) -> int:
        """Returns how many samples to generate at once when the user does not say."""
        return 64

    def check_batch(self, tensors: Mapping[str, Tensor]) -> int:
        """Refuses a batch of a user's own DataLoader that the loss would misread, and returns its count of examples."""
        return len(next(iter(tensors.values())))

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        """Returns a function that hashes each pretrained part, under `<the setting that names it>/<part>`."""
        return {}

    def check_sampling(self) -> None:
        """Tries whatever only sampling needs, so that anything missing fails before the first training step."""

    def prepare_sampling(self, samplings: Sequence[Any], device: torch.device) -> None:
        """Does work that must not share the device with the network, such as encoding prompts, before it is loaded."""

    def scheduled_values(self) -> dict[str, float]:
        """Returns the values of the recipe's own schedules at the latest step, for the log."""
        return {}

    def sampling(self, **options: Any) -> Any:
        """Returns validated sampling options: the run's own, overridden by `options`."""
        return self.sampling_type(**checked(self.sampling_type, {**self.run.config.sample, **options}))

    def exporters(self) -> Exporters:
        """Returns the functions that export the current weights, by format name."""
        return {"safetensors": lambda out: write_export(self, out, stored_state(self))}

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        if self.frozen_base:  # The captions are encoded by now, so the text encoder has made room.
            self.frozen_base.load()

    def configure_callbacks(self) -> list[Callback]:
        return [self.stepping]

    def configure_optimizers(self) -> Any:
        make, self.stepping.own_optimizer = self.run.make_optimizer, True
        rates, by_rate = self.learning_rates, defaultdict(list)
        for name, weight in trainable_parameters(self).items():
            by_rate[next((rate for prefix, rate in rates.items() if name.startswith(prefix)), None)].append(weight)
        return make(
            [
                {**group, **({"lr": rate} if rate else {})}
                for rate, weights in by_rate.items()
                for group in parameter_groups(make, weights, self.blocks())
            ]
        )

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if not self.stepping.started:
            raise UserError("configure_callbacks must also return those of super().configure_callbacks().")
        batch = as_batch(batch, self, "train", self.stepping.next_position(self.trainer))
        self.stepping.begin_batch(self.trainer, batch, batch_idx)
        terms = self.loss(batch)
        if batch.plan.weights:
            weights = torch.tensor(batch.plan.weights).to(self.device, non_blocking=True)
            terms = {name: values * weights for name, values in terms.items()}
        self.stepping.add_losses(self.trainer, batch, terms)
        if self.stepping.logs_batches:
            for name, values in terms.items():
                self.log(
                    f"train/{name}", values.mean(), prog_bar=name == "loss" and bool(self.trainer.progress_bar_callback)
                )
        return terms["loss"].mean()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.stepping.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    @torch.compiler.disable
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Logs `val/loss`, and returns each example's loss. An example gets the same noise and time on every call."""
        batch = as_batch(batch, self, "validation", batch_idx << 32)
        reloaded = self.trainer.ckpt_path and self.trainer.state.fn != "fit"  # The optimizer state is then stale.
        with evaluating(self), optimizers_average([] if reloaded else self.trainer.optimizers):
            losses = self.loss(batch)["loss"]
        count = 0 if batch.is_filler else len(losses)
        internals.note_batch_size(self.trainer, count)
        self.log("val/loss", losses.mean(), sync_dist=True, prog_bar=True)
        return losses[:count]

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stepping.flush_losses(self.trainer)
        if not total_norm(trainable_parameters(self).values(), self.device).isfinite():
            raise DivergedError(f"Non-finite weights after step {self.progress.step}.")
        about_data = {}
        if isinstance(data := internals.datamodule_of(self.trainer), DiffusionData):
            about_data = {"split": data.history.split_record, "validation": data.validation_fingerprint()}
            checkpoint.pop("loops", None)  # It counts batches, whose size a resumed run may change.
        if "ema" not in checkpoint and any(map(keeps_an_average, self.trainer.optimizers)):
            with optimizers_average(self.trainer.optimizers):
                checkpoint["ema"] = for_saving(
                    {name: p.detach().clone() for name, p in trainable_parameters(self).items()}
                )
        stored, window = stored_state(self).keys(), self.stepping.losses.window
        checkpoint.update(
            header(self.run.config_of(self).plain(), self.run.identity, asdict(self.progress), window),
            **about_data,
            contents=self.run.contents,
            notes=self.run.notes,
            epoch=checkpoint["epoch"],
            precision={"name": self.trainer.precision, "device": self.device.type},
            state_dict={name: tensor for name, tensor in checkpoint["state_dict"].items() if name in stored},
        )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Loads the module as Lightning does, after upgrading the stored arguments to the current format."""
        if (
            isinstance(checkpoint_path, str | Path)
            and Path(checkpoint_path).is_file()
            and not kwargs.get("hparams_file")
        ):
            kwargs = {**read_checkpoint(Path(checkpoint_path)).get("hyper_parameters", {}), **kwargs}
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, "the checkpoint")  # A user's own Trainer reads it as it is.
        check_weights(self, checkpoint["state_dict"], "the checkpoint")
        own = self.state_dict()
        checkpoint["state_dict"] = {**own, **read_whole(checkpoint["state_dict"], into=own)}
        data, split = internals.attached_datamodule(self), checkpoint["split"]
        is_unaware = isinstance(data, DiffusionData) and data.root and not data.history.earlier_split
        if data and is_unaware and split not in (None, data.history.split_record):  # Only under a user's own Trainer.
            data.reset(History(data.root, split=split))
            data.setup("fit")
        self.stepping.progress = Progress(**checkpoint["progress"])
        self.stepping.losses.window, self.stepping.lightning_counts = checkpoint["log_window"], "loops" in checkpoint
