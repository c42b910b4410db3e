"""The bookkeeping of optimizer steps: counters, learning rates, clipping and the check for divergence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diffusion.config.schema import Schedule
from lightning_diffusion.data.stream import Batch
from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime.sharding import total_norm
from lightning_diffusion.training import lightning_internals as internals
from lightning_diffusion.training.datamodule import DiffusionData
from lightning_diffusion.training.loss_log import DivergedError, LossLog
from lightning_diffusion.training.optimization import keep_configured_settings, put_in_training_mode
from lightning_diffusion.training.run import Run
from lightning_diffusion.training.stochastic_rounding import round_stochastically
from lightning_diffusion.training.weights import frozen_networks

# A run that has diverged is stopped within this many steps, however rarely it logs.
_MAX_UNFLUSHED = 50


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # steps that changed the weights: all but those skipped for fp16 overflow
    position: int = 0  # in the example stream


def total_steps(trainer: Trainer) -> int:
    """Returns the step at which the run will end, or −1 if that is not known."""
    if trainer.max_steps >= 0 or (trainer.max_epochs or -1) < 0:
        return trainer.max_steps
    return int(trainer.estimated_stepping_batches)


class Stepping(Callback):
    """The callback that tracks a `DiffusionModule`'s optimizer steps. It runs after the Trainer's own callbacks."""

    def __init__(self) -> None:
        self.progress, self.losses = Progress(), LossLog()
        self.started = False
        # Whether the latest batch completed an optimizer step, and whether that step changed the weights.
        self.stepped = self.updated = False
        self.logs_batches = True  # False if a callback logs the means of `losses` instead
        self.own_optimizer = False  # whether the run's factory made it
        self.lightning_counts = False  # whether the checkpoint has the state of its loops
        self.timer: Timer | None = None  # if the schedule follows trainer.max_time
        self._schedule, self._base_rates = Schedule(), list[float]()
        self._sizes: dict[int, int] = {}  # of the open step's batches
        self._grad_norm: Tensor | None = None
        self._latest_rate: float | None = None
        self._time_spent: float | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, pl_module.run)
        self.started = True
        if self.follows_max_steps(pl_module) and total_steps(trainer) < 1:
            raise UserError("The run has a schedule without a length. Set trainer.max_steps.")
        for frozen in frozen_networks(pl_module):  # The first step loads those that steps need.
            frozen.unload()

    def follows_max_steps(self, module: Any) -> bool:
        """Returns whether any schedule takes its length from `trainer.max_steps`."""
        return module.needs_max_steps or (module.run.config.schedule.lacks_length and not self.timer)

    def _start(self, trainer: Trainer, run: Run) -> None:
        """Sets up the optimizer and the counters, before Lightning restores the optimizer's state."""
        if len(trainer.optimizers) > 1:
            raise UserError("A DiffusionModule takes one optimizer. Give it several parameter groups instead.")
        optimizer, self._schedule, self._sizes = trainer.optimizers[0], run.config.schedule, {}
        rates: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        scheduled = (
            dict(run.config.schedule) != dict(Schedule()) and not trainer.lr_scheduler_configs and None not in rates
        )
        self._base_rates = rates if scheduled else []
        if dict(run.config.schedule) != dict(Schedule()) and not scheduled and run.origin.chose_within("schedule"):
            raise UserError("Leave out schedule.*: the optimizer has a scheduler of its own, or no learning rate.")
        if not self.own_optimizer and run.origin.chose_within("optimizer"):
            raise UserError("Leave out optimizer.*: the module makes its own optimizer.")
        if self.own_optimizer and not trainer.lr_scheduler_configs:
            keep_configured_settings(optimizer)
        if trainer.precision == "bf16-true":
            round_stochastically(optimizer, lambda: self.progress.step)
        if run.optimizer_states:
            trainer.strategy.load_optimizer_state_dict({"optimizer_states": run.optimizer_states})
            run.optimizer_states = None
        if trainer.ckpt_path and not self.lightning_counts:
            internals.count_from(trainer, self.progress.step)
        elif (
            not trainer.ckpt_path and self.progress.step != trainer.global_step
        ):  # A new fit counts afresh, but goes on to new examples.
            self.progress, self.losses = (
                Progress(trainer.global_step, trainer.global_step, self.progress.position),
                LossLog(),
            )
        if run.config.schedule.lacks_length and total_steps(trainer) < 1:
            self.timer = next(iter(internals.callbacks_of(trainer, Timer)), None)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        put_in_training_mode(trainer.optimizers[0])
        self._set_rates(trainer)

    def next_position(self, trainer: Trainer) -> int:
        """Returns the stream position of rank 0's next batch."""
        return self.progress.position + sum(self._sizes.values()) * trainer.world_size

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if isinstance(batch, Batch):
            torch.manual_seed(batch.plan.keys[0])  # For layers that use torch's own generator, such as dropout.
            self.begin_batch(trainer, batch, batch_idx)

    def begin_batch(self, trainer: Trainer, batch: Batch, index: int) -> None:
        self.stepped = False
        internals.note_batch_size(trainer, len(batch.keys))
        if not self._repeats(trainer):
            self._sizes[index] = len(batch.keys)

    def _repeats(self, trainer: Trainer) -> bool:
        """Returns whether the batch is being run again within one step, as an optimizer with a line search does."""
        return self.progress.step > trainer.global_step

    def add_losses(self, trainer: Trainer, batch: Batch, terms: Mapping[str, Tensor]) -> None:
        if not self._repeats(trainer):
            self.losses.add_batch(batch.plan.indices, terms)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves this to fused optimizers, too late for the norm.
        gradients = (weight.grad for weight in _weights(optimizer) if weight.grad is not None)
        self._grad_norm, self.stepped = total_norm(gradients, trainer.lightning_module.device), True
        if self._repeats(trainer):
            return
        # Overflow is routine in fp16 while the scale can still fall. Asking makes the host wait, so only fp16 does.
        self.updated = scaler is None or bool(self._grad_norm.isfinite()) or scaler.get_scale() < 1
        if self.timer:
            spent, left = self.timer.time_elapsed(), self.timer.time_remaining() or 0
            # One clock for all ranks, or their weights would drift apart.
            self._time_spent = trainer.strategy.broadcast(spent / (spent + left))
        self._step_epoch_schedulers(trainer)
        self._set_rates(trainer)
        self._latest_rate = optimizer.param_groups[0].get("lr")
        progress = self.progress
        progress.position, self._sizes = self.next_position(trainer), {}
        progress.step += 1
        progress.updates += self.updated
        self.losses.close_step(progress.step, self._grad_norm if self.updated else None)

    def _step_epoch_schedulers(self, trainer: Trainer) -> None:
        """Steps the per-epoch learning rate schedulers, which Lightning never would in an endless epoch."""
        data, step = internals.datamodule_of(trainer), self.progress.step
        if not (step and getattr(data, "endless", False)):
            return
        for config in trainer.lr_scheduler_configs:
            epoch = data.steps_for(1, data.batch_size * trainer.world_size * trainer.accumulate_grad_batches)
            metric = trainer.callback_metrics.get(config.monitor or "") if config.reduce_on_plateau else None
            due = config.interval == "epoch" and step % (epoch * config.frequency) == 0
            if due and (metric is not None or not config.reduce_on_plateau):
                trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)

    def clip(self, optimizer: Optimizer, limit: float | None, algorithm: str | None) -> None:
        # Lightning's own clipping refuses fused optimizers, and would work the norm out a second time.
        if limit and algorithm == "value":
            nn.utils.clip_grad_value_(_weights(optimizer), limit)
        elif limit and self._grad_norm is not None:
            nn.utils.clip_grads_with_norm_(_weights(optimizer), limit, self._grad_norm)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._set_rates(trainer)  # Early, for callbacks that read them.
        if self.losses.unflushed >= _MAX_UNFLUSHED:
            self.flush_losses(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.flush_losses(trainer)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(batch, Batch):
            internals.note_batch_size(trainer, 0 if batch.is_filler else len(batch.keys))

    def flush_losses(self, trainer: Trainer) -> None:
        """Reads the finished steps' losses from the device, and stops the run if one was not finite."""
        data = internals.datamodule_of(trainer)
        ours = isinstance(data, DiffusionData)
        try:
            self.losses.flush_losses(
                lambda index: data.splits[0].name(index) if ours else f"example {index} from the loader"
            )
        except DivergedError as error:
            if trainer.precision != "16-mixed":
                raise
            cause = "The likelier cause is that the network overflows fp16, which trainer.precision=32 avoids."
            raise DivergedError(f"{error}\n{cause}") from error

    def _factor(self, trainer: Trainer, updates: int) -> float:
        return self._schedule.factor(updates, total_steps(trainer), self._time_spent)

    def _set_rates(self, trainer: Trainer) -> None:
        for group, rate in zip(trainer.optimizers[0].param_groups, self._base_rates, strict=False):
            group["lr"] = rate * self._factor(trainer, self.progress.updates)

    def latest_rate(self, trainer: Trainer) -> float | None:
        """Returns the learning rate of the latest update, if the optimizer has one."""
        if self._base_rates:
            return self._base_rates[0] * self._factor(trainer, max(0, self.progress.updates - 1))
        return self._latest_rate or trainer.optimizers[0].param_groups[0].get("lr")


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
