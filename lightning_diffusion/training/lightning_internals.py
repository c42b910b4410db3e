"""Every use of Lightning's private state. A test checks that each attribute named here exists."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.device_dtype_mixin import _update_properties

C = TypeVar("C")


def _open(trainer: Trainer) -> Any:
    return trainer


def callbacks_of(trainer: Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in _open(trainer).callbacks if isinstance(callback, kind)]


def datamodule_of(trainer: Trainer) -> Any:
    return _open(trainer).datamodule


def attached_datamodule(module: LightningModule) -> Any:
    """Returns the data module of the module's Trainer, or None if there is no Trainer or no data module."""
    return module._trainer and datamodule_of(module._trainer)


def checkpoint_of(trainer: Trainer) -> dict[str, Any]:
    """Returns what `save_checkpoint` would write. Every rank must call this."""
    return _open(trainer)._checkpoint_connector.dump_checkpoint(weights_only=False)


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def note_device(module: LightningModule, device: torch.device) -> None:
    """Sets `module.device` without moving anything, for a module whose parts were moved one by one."""
    _update_properties(module, device=device)


def note_batch_size(trainer: Trainer, size: int) -> None:
    """Tells `self.log` the batch size, which it cannot infer from a `Batch`."""
    # Lightning averages the ranks' sizes, and would round the average of integers down.
    _open(trainer)._results.batch_size = float(size)


def count_from(trainer: Trainer, step: int) -> None:
    """Sets Lightning's step, epoch and batch counters to their values after `step`, at the current batch size."""
    fit, accumulation = trainer.fit_loop, trainer.accumulate_grad_batches
    loop = fit.epoch_loop
    for steps in (
        loop.automatic_optimization.optim_progress.optimizer.step,
        loop.manual_optimization.optim_step_progress,
    ):
        steps.total.ready = steps.total.completed = step
    loop._batches_that_stepped = step  # What loggers take for the step.
    fit.setup_data()
    if 0 < (length := fit.max_batches) < float("inf"):
        epoch, within = divmod(step, -(-int(length) // accumulation))
        for tracker, count in (
            *((fit.epoch_progress.total, epoch), (fit.epoch_progress.current, epoch)),
            (loop.batch_progress.total, epoch * int(length) + within * accumulation),
            (loop.batch_progress.current, within * accumulation),
        ):
            vars(tracker).update(dict.fromkeys(("ready", "started", "processed", "completed"), count))
        loop.restarting = within > 0


def before_the_loop(trainer: Trainer, function: Callable[[], None]) -> None:
    """Has `function` called once all state is restored. Unlike `on_train_start`, it runs even if no step remains."""
    run = trainer.fit_loop.run

    def call_and_run() -> None:
        del trainer.fit_loop.run
        function()
        run()

    _open(trainer).fit_loop.run = call_and_run


def ignore_signals(trainer: Trainer) -> None:
    """Disables Lightning's signal handling, which hangs under DDP and forces a GPU sync at every batch."""
    _open(trainer)._signal_connector.register_signal_handlers = lambda: None
    _open(trainer).fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def divert_logs(trainer: Trainer, sink: Callable[[Mapping[str, Any]], None], every: int) -> None:
    """Sends `self.log`'s metrics to `sink` instead of the loggers; training metrics go once in `every` steps."""
    _open(trainer).log_every_n_steps = every
    _open(trainer)._logger_connector.log_metrics = lambda metrics, step=None: sink(metrics)


def validate_only_on_request(trainer: Trainer) -> None:
    """Turns off Lightning's periodic validation, whose interval counts batches instead of optimizer steps."""
    _open(trainer).fit_loop.epoch_loop._should_check_val_fx = lambda fetcher: False


def run_validation(trainer: Trainer) -> None:
    """Runs Lightning's validation loop with all of its hooks, between two training steps."""
    connector = trainer._logger_connector
    first = connector._first_loop_iter
    trainer.validating, connector._first_loop_iter = True, None
    try:
        trainer.fit_loop.epoch_loop.val_loop.run()
    finally:
        trainer.training, connector._first_loop_iter = True, first
