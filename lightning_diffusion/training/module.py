"""The base module. A recipe says how a batch becomes a loss and a request becomes samples; this does the rest."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import Timer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diffusion.config.build import build, checked
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError, listing
from lightning_diffusion.training import checkpoints
from lightning_diffusion.training.acceleration import compile_blocks, recompute_activations
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.exports import write_safetensors
from lightning_diffusion.training.ledger import DivergedError, Ledger
from lightning_diffusion.training.optimization import (
    OptimizerFactory,
    Schedule,
    keep_configured_settings,
    parameter_groups,
)
from lightning_diffusion.training.samples import SampleRequest
from lightning_diffusion.training.sharding import local, total_norm

D = TypeVar("D", bound=DiffusionData)

# A run that has diverged is stopped within this many steps, however rarely it logs.
_MAX_UNSETTLED = 50


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # steps that changed the weights: all but those skipped for fp16 overflow
    position: int = 0  # in the example stream


@dataclass
class Original:
    """Another project's checkpoint in our terms. `moments` holds AdamW's state by parameter name."""

    module: "DiffusionModule"
    ema: dict[str, Tensor] | None
    step: int
    moments: dict[str, dict[str, Tensor]]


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

    model: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress()
        self.ledger = Ledger()
        self.make_optimizer: OptimizerFactory = partial(torch.optim.AdamW, lr=1e-4, weight_decay=0.0, fused=True)
        self.schedule = Schedule()
        self.sample_settings: dict[str, Any] = {}
        # Another run's, for a new one to start with.
        self.initial_optimizer_states: list[dict[str, Any]] | None = None
        # Stored in checkpoints: the run's configuration, and the part of it that a resumed run must share.
        self.config: dict[str, Any] = {}
        self.identity: dict[str, Any] = {}
        # Whether the latest batch completed an optimizer step, and whether that step changed the weights.
        self.stepped = self.updated = False
        self._examples = 0
        self._grad_norm: Tensor | None = None
        # For a schedule that follows trainer.max_time: Lightning's clock, and the share of the time that has gone.
        self._timer: Timer | None = None
        self._time_spent: float | None = None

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

    def has_fixed_shapes(self) -> bool:
        """Whether every training batch has the same shapes, so that the compiler may specialise on them."""
        return True

    def follows_max_steps(self) -> bool:
        """Whether any schedule takes its length from `trainer.max_steps`."""
        return self.schedule.lacks_length and not self._timer

    def sample_batch_size(self, sampling: Any) -> int:
        """How many samples to make at once when the user does not say."""
        return 64

    def load_decoder(self) -> None:
        """Load whatever only sampling needs, so that its absence shows before the first step."""

    def release(self) -> None:
        """Unload whatever only evaluation needed."""

    def scheduled_values(self) -> dict[str, float]:
        """The recipe's own schedules at the latest step, for the log."""
        return {}

    def sampling(self, **options: Any) -> Any:
        """Checked sampling options: the run's own, with `options` laid over them."""
        return self.sampling_type(**checked(self.sampling_type, {**self.sample_settings, **options}))

    @classmethod
    def import_original(cls, source: Path, settings: Mapping[str, Any]) -> Original:
        raise UserError("This recipe has no original checkpoint format to import.")

    def exporters(self) -> dict[str, Callable[[Path], None]]:
        """Functions that write the current weights, by format name."""
        keys = self.exported_data_keys
        return {"safetensors": lambda out: write_safetensors(out, self.stored_state(), self.stored_config(), keys)}

    # Training.

    def accelerate(self, *, compile: bool | str = False, activation_checkpointing: bool = False) -> Self:
        if activation_checkpointing:
            recompute_activations(self.blocks())
        if compile:
            compile_blocks(self.blocks(), "inductor" if compile is True else compile, self.has_fixed_shapes())
        return self

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def configure_optimizers(self) -> Optimizer:
        optimizer = self.make_optimizer(parameter_groups(self.make_optimizer, self.trainable().values(), self.blocks()))
        keep_configured_settings(optimizer)
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def on_fit_start(self) -> None:
        if self.schedule.lacks_length and self.trainer.max_steps < 1:
            callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
            self._timer = next((callback for callback in callbacks if isinstance(callback, Timer)), None)
        if self.follows_max_steps() and self.trainer.max_steps < 1:
            raise UserError("The run has a schedule without a length. Set trainer.max_steps.")
        if self.initial_optimizer_states:
            self.trainer.strategy.load_optimizer_state_dict({"optimizer_states": self.initial_optimizer_states})
            self.initial_optimizer_states = None
        # Lightning's own loop state is left out of checkpoints: it counts batches, whose size a resumed run may change.
        steps = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
        steps.total.ready = steps.total.completed = self.progress.step

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # For layers that use torch's own generator, such as dropout.
        torch.manual_seed(batch.plan.keys[0])

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self.stepped = False
        terms = self.loss(batch)
        if batch.plan.weights:
            weights = torch.tensor(batch.plan.weights).to(self.device, non_blocking=True)
            terms = {name: values * weights for name, values in terms.items()}
        self.ledger.add_batch(batch.plan.indices, terms)
        self._examples += len(batch.plan.indices)
        return terms["loss"].mean()

    def learning_rates(self, updates: int) -> list[float]:
        factor = self.schedule.factor(updates, self.trainer.max_steps, self._time_spent)
        return [rate * factor for rate in self._base_rates]

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._timer:
            spent, left = self._timer.time_elapsed(), self._timer.time_remaining() or 0
            # One clock for all ranks, or their weights would drift apart.
            self._time_spent = self.trainer.strategy.broadcast(spent / (spent + left))
        for group, rate in zip(optimizer.param_groups, self.learning_rates(self.progress.updates), strict=True):
            group["lr"] = rate
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves this to fused optimizers, too late for the norm.
        self._grad_norm = total_norm(_gradients(optimizer), self.device)
        # Overflow is routine in fp16 while the scale can still fall. Asking makes the host wait, so only fp16 does.
        self.updated = scaler is None or bool(self._grad_norm.isfinite()) or scaler.get_scale() < 1

        self.stepped = True
        self.progress.step += 1
        self.progress.updates += self.updated
        self.progress.position += self._examples * self.trainer.world_size
        self._examples = 0
        self.ledger.close_step(self.progress.step, self._grad_norm if self.updated else None)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        # Lightning's own clipping refuses fused optimizers, and would work the norm out a second time.
        if not gradient_clip_val or self._grad_norm is None:
            return
        gradients = [local(gradient) for gradient in _gradients(optimizer)]
        if gradient_clip_algorithm == "value":
            torch._foreach_clamp_min_(gradients, -gradient_clip_val)
            torch._foreach_clamp_max_(gradients, gradient_clip_val)
        else:
            factor = (gradient_clip_val / (self._grad_norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.ledger.unsettled >= _MAX_UNSETTLED:
            self.settle()

    def on_train_end(self) -> None:
        self.settle()

    def settle(self) -> None:
        """Bring the ledger up to date, stopping the run if a step was not finite."""
        self.ledger.settle(lambda index: self.trainer.datamodule.splits[0].name(index))  # type: ignore[attr-defined]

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

    def defaults_beyond(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that stored `settings` lack. They are newer, and their defaults are how things were before."""
        parameters = inspect.signature(type(self)).parameters
        return {key: p.default for key, p in parameters.items() if key not in settings and p.default is not p.empty}

    def own_data(self, kind: type[D]) -> D:
        """The data that this model was trained on. If that has changed, what it now holds out may have been seen."""
        if "_target_" not in self.config.get("data", {}):
            raise UserError("This checkpoint does not record its data. Give reference=<a prepared dataset>.")
        try:
            data = build(self.config["data"], kind, "data")
            fingerprint = data.fingerprint()
        except UserError as error:
            raise UserError(f"The run's data cannot be read, so give reference=<held-out data>. {error}") from error
        if fingerprint != self.identity.get("data.root"):
            raise UserError(f"{data.root} has changed since training, so give reference=<held-out data>.")
        return data

    def stored_config(self) -> dict[str, Any]:
        """Enough to build this module again."""
        model = {"_target_": f"{type(self).__module__}.{type(self).__qualname__}", **self.hparams}
        return {"model": model, "sample": self.sample_settings, **self.config}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.settle()
        if not total_norm(self.trainable().values(), self.device).isfinite():
            raise DivergedError(f"Non-finite weights after step {self.progress.step}.")
        stored = self.stored_state().keys()
        checkpoint.pop("loops", None)
        checkpoint.update(
            checkpoints.header(self.stored_config(), self.identity, asdict(self.progress), self.ledger.window),
            state_dict={name: tensor for name, tensor in checkpoint["state_dict"].items() if name in stored},
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.check_weights(checkpoint["state_dict"], "the checkpoint")
        checkpoint["state_dict"] = {**self.state_dict(), **checkpoint["state_dict"]}
        self.progress = Progress(**checkpoint["progress"])
        self.ledger.window = checkpoint["log_window"]


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
