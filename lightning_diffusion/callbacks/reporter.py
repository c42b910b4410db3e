"""Writing losses, metrics, throughput and all `self.log` values to `metrics.jsonl` and the loggers."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer

from lightning_diffusion.callbacks.base import Evaluation, StepCallback
from lightning_diffusion.callbacks.checkpointer import Checkpointer
from lightning_diffusion.callbacks.ema import find_ema
from lightning_diffusion.callbacks.posthoc_ema import PostHocEMA
from lightning_diffusion.callbacks.preemption import EvaluationAbandoned, abandon_if_stopping
from lightning_diffusion.callbacks.validation import Validation
from lightning_diffusion.checkpoint.run_folder import RunFolder
from lightning_diffusion.errors import DataError, UserError
from lightning_diffusion.models.frozen import unloading
from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.hardware import peak_memory_mb
from lightning_diffusion.runtime.sharding import local_bytes
from lightning_diffusion.training.lightning_internals import before_the_loop, callbacks_of, divert_logs, run_validation
from lightning_diffusion.training.weights import evaluating, frozen_networks


class Reporter(StepCallback):
    """Runs the evaluations that are due, and logs their results with the training metrics.

    It runs after the step's checkpoint is saved, so a failing evaluation loses no training. A resumed run writes the
    log line that the interrupted run missed.
    """

    def __init__(self, folder: RunFolder, log_every: int, eval_every: int) -> None:
        self.folder, self.log_every, self.eval_every = folder, log_every, eval_every
        self.evaluations: list[Evaluation] = []
        # Each is called on every rank with what has just been written.
        self.listeners: list[Callable[[Mapping[str, float]], None]] = []
        self._line: dict[str, float] | None = None  # the log line being collected, during evaluations
        self._began = time.monotonic()  # as if the earlier launches had led up to this one without a pause

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for evaluation in callbacks_of(trainer, Evaluation):
            if evaluation.every is None:
                evaluation.every = self.eval_every
            if evaluation.every:
                evaluation.prepare()
                self.evaluations.append(evaluation)
        self.module.stepping.logs_batches = False
        divert_logs(trainer, self._take_logged, self.log_every)
        before_the_loop(trainer, self._catch_up)

    def _catch_up(self) -> None:
        self._restart_clock()
        self._first_step, losses = self.step, self.module.stepping.losses
        if self.trainer.is_global_zero:
            self.folder.metrics.rewind(self.step)
        self._began = time.monotonic() - (self.folder.metrics.last.get("perf/elapsed_seconds") or 0)
        if self.step == 0:
            self._report(False, [evaluation for evaluation in self.evaluations if evaluation.at_start])
        last = ranks.gather(self.folder.metrics.last)[0]
        if last.get("step") != self.step:
            if losses.window:
                self.on_step_end()
            return
        if "train/examples" in last:
            losses.take_window()
        for listener in self.listeners:
            listener(last)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock()

    def on_step_end(self) -> None:
        final = self.step == self.trainer.max_steps
        if final:
            divert_logs(self.trainer, self._take_logged, 1)
        due = [evaluation for evaluation in self.evaluations if final or evaluation.is_due()]
        self._report(final or self.due(self.log_every), due)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A time limit or a callback ended the run, at a step that nobody knew would be the last.
        if self.step not in (trainer.max_steps, self._first_step):
            self._report(True, [evaluation for evaluation in self.evaluations if not evaluation.is_due()])

    def _report(self, training: bool, evaluations: Sequence[Evaluation]) -> None:
        if not training and not evaluations:
            return
        self.module.stepping.flush_losses(self.trainer)
        values: dict[str, float] = {}
        self._line = values
        try:
            with unloading(frozen_networks(self.module)), evaluating(self.module):
                self._evaluate(evaluations, values)
        except EvaluationAbandoned:
            return
        except DataError:
            raise
        except UserError as error:  # For example, a moved base model. As a DataError, it gets the run saved.
            raise DataError(str(error)) from error
        finally:
            self._line = None
        if training and self.module.stepping.losses.window:
            values = {**self._training_values(), **values}
        self._write(values)
        if evaluations:
            for checkpointer in callbacks_of(self.trainer, Checkpointer):
                checkpointer.save_what_validation_changed()

    def _evaluate(self, evaluations: Sequence[Evaluation], values: dict[str, float]) -> None:
        start = time.perf_counter()
        for evaluation in evaluations:
            abandon_if_stopping(self.trainer)
            with self.trainer.precision_plugin.forward_context(), _without_logging(self.module):
                values.update(evaluation.evaluate(self.folder.previews))
        if any(isinstance(evaluation, Validation) for evaluation in evaluations):
            # Validation runs last, since Lightning's callbacks read the other metrics when it ends.
            self._show({f"train/{name}": mean for name, mean in self.module.stepping.losses.means().items()} | values)
            run_validation(self.trainer)
        self._since += time.perf_counter() - start

    def _take_logged(self, logged: Mapping[str, Any]) -> None:
        values = {name: float(value) for name, value in logged.items() if name != "step"}
        if self._line is not None:
            self._line.update(values)
        else:  # Write even with no values: the listeners run collectives, and another rank may have some.
            self._write(values)

    def _training_values(self) -> dict[str, float]:
        progress, stepping = self.module.progress, self.module.stepping
        training = {**stepping.losses.take_window(), **self.module.scheduled_values()}
        if (rate := stepping.latest_rate(self.trainer)) is not None:
            training["lr"] = float(rate)
        training["examples"] = progress.position
        if progress.updates != progress.step:
            training["skipped_steps"] = progress.step - progress.updates
        values = {f"train/{name}": value for name, value in training.items()}
        if examples := progress.position - self._position:
            values["perf/examples_per_second"] = examples / (time.perf_counter() - self._since)
        values["perf/peak_memory_mb"] = max(ranks.gather(peak_memory_mb(self.module.device)))
        values["perf/state_memory_mb"] = max(ranks.gather(self._state_bytes())) / 2**20
        self._restart_clock()
        return values

    def _state_bytes(self) -> int:
        """Returns the bytes that this rank holds for the weights, their EMAs and the optimizer's state."""
        ema, states = find_ema(self.trainer), (state for o in self.trainer.optimizers for state in o.state.values())
        moments = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
        posthoc = (tensor for kept in callbacks_of(self.trainer, PostHocEMA) for tensor in kept.averages.values())
        packed = (buffer for buffer in self.module.buffers() if buffer.dtype == torch.uint8)  # a quantised base
        swapped = self.module.frozen_base.host_bytes if self.module.frozen_base else 0
        return swapped + local_bytes(
            [*self.module.parameters(), *packed, *(ema.average.values() if ema else ()), *posthoc, *moments]
        )

    def _restart_clock(self) -> None:
        self._since, self._position = time.perf_counter(), self.module.progress.position

    def _show(self, values: Mapping[str, float]) -> None:
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})

    def _write(self, values: dict[str, float]) -> None:
        self._show(values)
        if self.trainer.is_global_zero and values:
            clock = {"perf/elapsed_seconds": time.monotonic() - self._began, "perf/unix_time": time.time()}
            self.folder.metrics.write({"step": self.step, **values, **{k: round(v, 3) for k, v in clock.items()}})
            for logger in self.trainer.loggers:
                logger.log_metrics(values, self.step)
        for listener in self.listeners:
            listener(values)


@contextmanager
def _without_logging(module: LightningModule) -> Iterator[None]:
    """Disables `module.log`, whose values would be taken for training metrics outside Lightning's validation loop."""
    vars(module)["log"] = lambda *_, **__: None
    try:
        yield
    finally:
        del vars(module)["log"]
