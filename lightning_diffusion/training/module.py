"""The base module. A recipe says how a batch becomes a loss and a request becomes samples; this does the rest."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diffusion.checkpoint.format import header, read_checkpoint
from lightning_diffusion.checkpoint.migrate import upgrade_checkpoint
from lightning_diffusion.checkpoint.sharded import read_whole
from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.config.build import checked
from lightning_diffusion.data.history import History
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.export.privacy import publishable
from lightning_diffusion.export.weights_file import write_safetensors
from lightning_diffusion.models.frozen import Frozen
from lightning_diffusion.models.frozen_base import FrozenBase, bases_are_postponed
from lightning_diffusion.runtime.sharding import for_saving, total_norm
from lightning_diffusion.sampling.files import SampleRequest
from lightning_diffusion.training import lightning_internals as internals
from lightning_diffusion.training.acceleration import compile_blocks, recompute_activations
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.loaders import as_batch
from lightning_diffusion.training.loss_log import DivergedError
from lightning_diffusion.training.optimization import keeps_an_average, optimizers_average, parameter_groups
from lightning_diffusion.training.run import Run
from lightning_diffusion.training.stepping import Progress, Stepping, total_steps

ADAPTER_KEYS = ("rank", "alpha", "targets", "text_targets", "block_indices")  # Each has a meaning only for an adapter.


@dataclass
class ImportedModel:
    """Another project's checkpoint in our terms. `moments` holds AdamW's state by parameter name."""

    module: "DiffusionModule"
    ema: dict[str, Tensor] | None
    step: int
    moments: dict[str, dict[str, Tensor]]
    read_keys: Sequence[str] = ()  # the settings that the file decided, and that later commands need not repeat


@dataclass
class ForeignWeights:
    """Another program's file to start a run from, and the `model.*` settings that it decides."""

    path: Path
    settings: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    preferred: Mapping[str, Any] = field(default_factory=dict)  # how it was trained, which a user may overrule

    def untyped(self, typed: Collection[str]) -> dict[str, Any]:
        """All that the file sets."""
        return {**{key: value for key, value in self.preferred.items() if key not in typed}, **self.settings}

    def completed(self, settings: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
        """`settings` with the file's. Those that the user has `typed` must agree with it."""
        for key in self.settings.keys() & typed:
            if settings[key] not in (None, self.settings[key]):
                found = as_argument(f"model.{key}", self.settings[key])
                raise UserError(f"{self.path} has {found}, and the command has {settings[key]}. Leave model.{key} out.")
        return {**settings, **self.untyped(typed)}

    def load_into(self, module: "DiffusionModule") -> None:
        module.load_weights({**module.stored_state(), **self.weights}, self.path)


class DiffusionModule(LightningModule, ABC):
    """Subclasses keep their network in `model`, and their complete arguments in `hparams`."""

    # The dataclass of this recipe's sampling options.
    sampling_type: ClassVar[type[Any]]
    # Arguments that must agree for one module's weights to make sense in another.
    architecture_keys: ClassVar[tuple[str, ...]] = ()

    # The seeds that `sample` and `evaluate` take when given none.
    sample_seeds: ClassVar[str] = "0"
    evaluation_seeds: ClassVar[str] = "0"

    # Arguments that do not shape the weights, and so may change on resuming.
    free_keys: ClassVar[tuple[str, ...]] = ()
    # For some arguments, those that the constructor works out from them and stores.
    derived_keys: ClassVar[Mapping[str, Sequence[str]]] = {}
    # Arguments that give the weights their meaning, and that a run therefore takes from its `init_from`.
    carried_keys: ClassVar[tuple[str, ...]] = ()
    # Arguments that complete a `pretrained` that is one file, and so go when a folder or a hub id replaces it.
    single_file_keys: ClassVar[tuple[str, ...]] = ()
    # Prefixes of weights that only help to train the others. `init_from` does without them, or leaves them behind.
    training_only: ClassVar[tuple[str, ...]] = ()
    # The `data.*` keys that sampling or scoring needs, and that an export therefore keeps.
    exported_data_keys: ClassVar[tuple[str, ...]] = ()
    # Linear layers of the blocks stay out of fp8 if their name contains one of these.
    fp8_excluded: ClassVar[tuple[str, ...]] = ("lora_",)
    # Whether sampling runs every layer under autocast, so that a GPU may hold the weights in 16 bits to begin with.
    always_autocast: ClassVar[bool] = False
    # Arguments that `plan fit=true` may set to save memory: at no cost, and at some cost in time.
    free_savings: ClassVar[Mapping[str, Any]] = {}
    slow_savings: ClassVar[Mapping[str, Any]] = {}
    fits_by_bf16_weights: ClassVar[bool] = False  # whether it may also choose bf16-true

    # What `loss` and `preview` may log, as train/<name> and val/<name>. Higher scores are better.
    logged_terms: ClassVar[tuple[str, ...]] = ()
    preview_scores: ClassVar[tuple[str, ...]] = ()
    # What the tensors are called if a user's own DataLoader gives them as a tuple.
    batch_names: ClassVar[tuple[str, ...]] = ()

    model: nn.Module
    frozen_base: FrozenBase | None = None  # if only adapters are trained

    def __init__(self) -> None:
        super().__init__()
        self.run, self.stepping = Run(), Stepping()

    @property
    def progress(self) -> Progress:
        return self.stepping.progress

    @property
    def config(self) -> Any:
        return self.run.config

    @config.setter
    def config(self, config: Any) -> None:
        self.run.config = config

    # What a recipe provides.

    @abstractmethod
    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """float32 `loss`, and any other terms to log, with one value per example. Draw only from `batch.random`."""

    @abstractmethod
    def write_samples(self, request: SampleRequest, sampling: Any) -> None:
        """Write the files for the `sample` verb."""

    @abstractmethod
    def preview(self, count: int, batch_size: int) -> Mapping[str, Tensor | float]:
        """uint8 pictures by name, from fixed seeds, and any scores to log as `val/<name>`. Every rank calls this."""

    def rehearse_preview(self, count: int, largest: Batch) -> None:
        """For the `plan` verb: take as much memory as sampling `count` at once does, in as few steps as will do."""

    def measure(self, reference: Path | None, sampling: Any, seeds: Sequence[int]) -> dict[str, Any]:
        """For the `evaluate` verb: scores on held-out examples, or on the dataset `reference`."""
        raise UserError("This recipe has no scores of its own.")

    def blocks(self) -> Iterable[nn.Module]:
        """The repeated parts of the network: the units of sharding, compilation, fp8 and recomputation."""
        return [self.model]

    def learning_rates(self) -> Mapping[str, float]:
        """For the weights whose names begin so, in the place of `optimizer.lr`."""
        return {}

    def has_fixed_shapes(self) -> bool:
        """Whether every training batch has the same shapes, so that the compiler may specialise on them."""
        return True

    def follows_max_steps(self) -> bool:
        """Whether any schedule takes its length from `trainer.max_steps`."""
        return self.run.schedule.lacks_length and not self.stepping.timer

    def sample_batch_size(self, sampling: Any) -> int:
        """How many samples to make at once when the user does not say."""
        return 64

    def count_examples(self, tensors: Mapping[str, Tensor]) -> int:
        """In a batch from a user's own DataLoader."""
        return len(next(iter(tensors.values())))

    def check_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Refuses a batch from a user's own DataLoader whose values the loss would misread."""

    @classmethod
    def full_size_defaults(cls, config: Mapping[str, Any]) -> list[str]:
        """Names the files in conf/defaults that replace the recipe's settings, if the model is no miniature."""
        return []

    @classmethod
    def method_defaults(cls, config: Mapping[str, Any]) -> list[str]:
        """Names those that follow from how the model is trained, and so also replace an experiment's settings."""
        return []

    def unused_keys(self) -> dict[str, str]:
        """Returns the arguments that have no effect beside the others, each with the reason."""
        if self.hparams.get("adapter") != "none":
            return {}
        return dict.fromkeys(ADAPTER_KEYS, "model.adapter=none trains every weight. Use model.adapter=lora.")

    def toy_advice(self) -> str | None:
        """If the model is too small to learn real data, returns what to type for a real one."""
        return None

    def pretrained_parts(self) -> dict[str, Callable[[], str]]:
        """Returns a way to the hash of each pretrained part, under `<the setting that names it>/<part>`."""
        return {}

    def check_pretrained_parts(self) -> None:
        """Refuses pretrained parts that are no longer those of the stored run."""
        for name, find in self.pretrained_parts().items():
            if name in self.run.contents and find() != self.run.contents[name]:
                key, _, part = name.partition("/")
                word = as_argument(key, self.hparams.get(key.removeprefix("model.")))
                raise UserError(
                    f"The {part} of {word} has changed since this model was trained. "
                    f"Give the {key} that it had, or type that one to use it all the same."
                )

    def check_sampling(self) -> None:
        """Try whatever only sampling needs, so that its absence shows before the first step."""

    def prepare_sampling(self, samplings: Sequence[Any], device: torch.device) -> None:
        """Do what must not share the device with the network, such as encoding prompts, before that is loaded."""

    def scheduled_values(self) -> dict[str, float]:
        """The recipe's own schedules at the latest step, for the log."""
        return {}

    def sampling(self, **options: Any) -> Any:
        """Checked sampling options: the run's own, with `options` laid over them."""
        return self.sampling_type(**checked(self.sampling_type, {**self.run.sampling, **options}))

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> ImportedModel:
        raise UserError("This recipe has no original checkpoint format to import.")

    @classmethod
    def read_foreign(cls, path: Path, settings: Mapping[str, Any]) -> ForeignWeights | None:
        """For `init_from`: None unless `path` is another program's file that this recipe can start from."""
        return None

    def exporters(self) -> dict[str, Callable[[Path], None]]:
        """Functions that write the current weights, by format name."""
        return {"safetensors": lambda out: self.write_export(out, self.stored_state())}

    def write_export(self, out: Path, weights: Mapping[str, Tensor], **settings: Any) -> None:
        """Writes `format=safetensors`, with `settings` in the place of the model's own."""
        config = self.stored_config()
        config = {**config, "model": {**config["model"], **settings}}
        write_safetensors(
            out, weights, publishable(config, self.exported_data_keys, self.run.export_captions), self.run.contents
        )

    def refuse_subclass(self, format_name: str) -> None:
        """Refuses a format that brings its own sampling code, which knows nothing of what a subclass has changed."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("lightning_diffusion."))
        if ours is not type(self):
            raise UserError(
                f"format={format_name} samples as {ours.__name__} does, and this is a {type(self).__name__}. Use "
                "format=safetensors. If only its training differs, add "
                f"model._target_=lightning_diffusion.{ours.__name__}."
            )

    def sample_notes(self, sampling: Any) -> dict[str, str]:
        """Returns the settings that shape a sample, for its file. A path becomes its name, since files get shared."""
        options = {key: value.name if isinstance(value, Path) else value for key, value in vars(sampling).items()}
        used = {key: value for key, value in options.items() if key not in ("prompt", "prompts") and value is not None}
        return {"settings": json.dumps({**used, **self.run.choices}, default=str)}

    # The frozen base.

    def rest_on(self, base: FrozenBase) -> None:
        """For the end of a constructor."""
        self.frozen_base = base
        if not bases_are_postponed():
            base.load()

    def load_base(self) -> None:
        if self.frozen_base:
            self.frozen_base.load()

    # Training.

    def accelerate(self, *, compile: bool | str = False, activation_checkpointing: bool = False) -> Self:
        if activation_checkpointing:
            recompute_activations(self.blocks())
        if compile:
            swapped = self.frozen_base.swapped if self.frozen_base else []  # Their copies cannot be part of a graph.
            blocks = [block for block in self.blocks() if block not in swapped]
            compile_blocks(blocks, "inductor" if compile is True else compile, self.has_fixed_shapes())
        return self

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def frozen_networks(self) -> list[Frozen]:
        return [value for value in vars(self).values() if isinstance(value, Frozen)]

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        self.load_base()  # Lightning has set up the data by now, and so the captions are encoded.

    def configure_optimizers(self) -> Any:
        make, self.stepping.own_optimizer = self.run.make_optimizer, True
        rates, by_rate = self.learning_rates(), defaultdict(list)
        for name, weight in self.trainable().items():
            by_rate[next((rate for prefix, rate in rates.items() if name.startswith(prefix)), None)].append(weight)
        return make(
            [
                {**group, **({"lr": rate} if rate else {})}
                for rate, weights in by_rate.items()
                for group in parameter_groups(make, weights, self.blocks())
            ]
        )

    def on_fit_start(self) -> None:
        self.stepping.start(self.trainer, self.run)
        if self.follows_max_steps() and total_steps(self.trainer) < 1:
            raise UserError("The run has a schedule without a length. Set trainer.max_steps.")
        for frozen in self.frozen_networks():  # The first step loads those that steps need.
            frozen.unload()

    def on_train_start(self) -> None:
        self.stepping.begin_training(self.trainer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if isinstance(batch, Batch):
            torch.manual_seed(batch.plan.keys[0])  # For layers that use torch's own generator, such as dropout.
            self.stepping.begin_batch(self.trainer, batch, batch_idx)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        batch = as_batch(batch, self, "train", self.stepping.next_position(self.trainer))
        self.stepping.begin_batch(self.trainer, batch, batch_idx)
        terms = self.loss(batch)
        if batch.plan.weights:
            weights = torch.tensor(batch.plan.weights).to(self.device, non_blocking=True)
            terms = {name: values * weights for name, values in terms.items()}
        self.stepping.add_losses(self.trainer, batch, terms)
        for name, values in terms.items() if self.stepping.logs_batches else ():
            self.log(
                f"train/{name}", values.mean(), prog_bar=name == "loss" and bool(self.trainer.progress_bar_callback)
            )
        return terms["loss"].mean()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        self.stepping.before_step(self.trainer, optimizer)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        self.stepping.clip(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.stepping.end_batch(self.trainer)

    def on_train_end(self) -> None:
        self.stepping.flush_losses(self.trainer)

    def on_validation_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if isinstance(batch, Batch):
            internals.note_batch_size(self.trainer, 0 if batch.is_filler else len(batch.keys))

    @torch.compiler.disable
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Logs `val/loss`, and returns each example's. An example's noise and time never change."""
        batch = as_batch(batch, self, "validation", batch_idx << 32)
        reloaded = self.trainer.ckpt_path and self.trainer.state.fn != "fit"  # The optimizer is then not the weights'.
        with self.evaluating(), optimizers_average([] if reloaded else self.trainer.optimizers):
            losses = self.loss(batch)["loss"]
        count = 0 if batch.is_filler else len(losses)
        internals.note_batch_size(self.trainer, count)
        self.log("val/loss", losses.mean(), sync_dist=True, prog_bar=True)
        return losses[:count]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode without gradients. Afterwards each part is back in the mode it had."""
        modes = {part: part.training for part in self.modules()}
        self.eval()
        try:
            # Evaluation has shapes of its own, for which compiling would cost more than it saves.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for part, training in modes.items():
                part.training = training

    # Checkpoints.

    def stored_state(self) -> dict[str, Tensor]:
        """The state without frozen parameters, which come from their own pretrained source."""
        frozen = {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in frozen}

    def check_weights(self, weights: Mapping[str, Tensor], origin: object) -> None:
        """Require exactly the stored state's names and shapes."""
        expected = self.stored_state()
        problems = [f"{name} is missing" for name in expected if name not in weights]
        for name, tensor in weights.items():
            if name not in expected:
                problems.append(f"{name} is not in the model")
            elif tensor.shape != expected[name].shape:
                problems.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")
        if problems:
            raise UserError(f"The weights in {origin} do not fit this model: {listing(problems, 4, '; ')}.")

    def load_weights(self, weights: Mapping[str, Tensor], origin: object) -> None:
        self.check_weights(weights, origin)
        self.load_state_dict(weights, strict=False)

    def stored_config(self) -> dict[str, Any]:
        """Enough to build this module again."""
        model = {"_target_": f"{type(self).__module__}.{type(self).__qualname__}", **self.hparams}
        return {"model": model, "sample": {}, **self.run.config}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.stepping.flush_losses(self.trainer)
        if not total_norm(self.trainable().values(), self.device).isfinite():
            raise DivergedError(f"Non-finite weights after step {self.progress.step}.")
        about_data = {}
        if isinstance(data := internals.datamodule_of(self.trainer), DiffusionData):
            about_data = {"split": data.history.split_record, "validation": data.validation_fingerprint()}
            checkpoint.pop("loops", None)  # It counts batches, whose size a resumed run may change.
        if "ema" not in checkpoint and any(map(keeps_an_average, self.trainer.optimizers)):
            with optimizers_average(self.trainer.optimizers):
                checkpoint["ema"] = for_saving({name: p.detach().clone() for name, p in self.trainable().items()})
        stored, window = self.stored_state().keys(), self.stepping.losses.window
        checkpoint.update(
            header(self.stored_config(), self.run.identity, asdict(self.progress), window),
            **about_data,
            contents=self.run.contents,
            notes=self.run.notes,
            epoch=checkpoint["epoch"],
            precision={"name": self.trainer.precision, "device": self.device.type},
            state_dict={name: tensor for name, tensor in checkpoint["state_dict"].items() if name in stored},
        )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's own, with the stored arguments brought up to date."""
        if (
            isinstance(checkpoint_path, str | Path)
            and Path(checkpoint_path).is_file()
            and not kwargs.get("hparams_file")
        ):
            kwargs = {**read_checkpoint(Path(checkpoint_path)).get("hyper_parameters", {}), **kwargs}
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade_checkpoint(checkpoint, "the checkpoint")  # A user's own Trainer reads it as it is.
        self.check_weights(checkpoint["state_dict"], "the checkpoint")
        own = self.state_dict()
        checkpoint["state_dict"] = {**own, **read_whole(checkpoint["state_dict"], into=own)}
        data, split = internals.attached_datamodule(self), checkpoint["split"]
        is_unaware = isinstance(data, DiffusionData) and data.root and not data.history.earlier_split
        if data and is_unaware and split not in (None, data.history.split_record):  # Only under a user's own Trainer.
            data.reset(History(data.root, split=split))
            data.setup("fit")
        self.stepping.progress = Progress(**checkpoint["progress"])
        self.stepping.losses.window, self.stepping.lightning_counts = checkpoint["log_window"], "loops" in checkpoint
