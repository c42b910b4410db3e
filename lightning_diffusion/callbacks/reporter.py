"""The run's log: training means, evaluations and speed, one line per step, to `metrics.jsonl` and the loggers."""

import time
from collections.abc import Sequence
from contextlib import suppress

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_diffusion import ranks
from lightning_diffusion.callbacks.base import Evaluation, StepCallback, callbacks_of
from lightning_diffusion.callbacks.ema import find_ema
from lightning_diffusion.callbacks.posthoc_ema import PostHocEMA
from lightning_diffusion.callbacks.preemption import EvaluationAbandoned, abandon_if_stopping
from lightning_diffusion.callbacks.validation import Validation
from lightning_diffusion.training.hardware import peak_memory_mb
from lightning_diffusion.training.run_folder import RunFolder
from lightning_diffusion.training.sharding import local_bytes


class Reporter(StepCallback):
    """Runs after the step's checkpoint, so a failing evaluation loses nothing. A resumed run makes up a missed line."""

    def __init__(self, folder: RunFolder, log_every: int, eval_every: int) -> None:
        self.folder, self.log_every, self.eval_every = folder, log_every, eval_every
        self._evaluations: list[Evaluation] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for evaluation in callbacks_of(trainer, Evaluation):
            if evaluation.every is None:
                evaluation.every = self.eval_every
            if evaluation.every:
                evaluation.prepare()
                self._evaluations.append(evaluation)
        self.module.release()
        self._restart_clock()
        self._first_step = self.step

        if trainer.is_global_zero:
            self.folder.metrics.rewind(self.step)
        last = ranks.gather(self.folder.metrics.last)[0]
        if last.get("step") != self.step:
            if self.module.ledger.window:
                self.on_step_end()
        elif "train/loss" in last:
            self.module.ledger.take_window()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock()

    def on_step_end(self) -> None:
        final = self.step == self.trainer.max_steps
        due = [evaluation for evaluation in self._evaluations if final or evaluation.is_due()]
        self._report(final or self.due(self.log_every), due)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A time limit or a callback ended the run, at a step that nobody knew would be the last.
        if self.step not in (trainer.max_steps, self._first_step):
            self._report(True, [evaluation for evaluation in self._evaluations if not evaluation.is_due()])

    def _report(self, training: bool, evaluations: Sequence[Evaluation]) -> None:
        if not training and not evaluations:
            return
        self.module.settle()
        with suppress(EvaluationAbandoned):
            values = self._evaluate(evaluations)
            if training and self.module.ledger.window:
                values = {**self._training_values(), **values}
            self._write(values)
            if any(isinstance(evaluation, Validation) for evaluation in evaluations):
                for callback in callbacks_of(self.trainer, Callback):
                    callback.on_validation_end(self.trainer, self.module)

    def _evaluate(self, evaluations: Sequence[Evaluation]) -> dict[str, float]:
        values, start = {}, time.perf_counter()
        for evaluation in evaluations:
            abandon_if_stopping(self.trainer)
            with self.module.evaluating(), self.trainer.precision_plugin.forward_context():
                values.update(evaluation.evaluate(self.folder.previews))
        if evaluations:
            self.module.release()
        self._since += time.perf_counter() - start
        return values

    def _training_values(self) -> dict[str, float]:
        progress = self.module.progress
        training = {**self.module.ledger.take_window(), **self.module.scheduled_values()}
        training["lr"] = self.module.learning_rates(max(0, progress.updates - 1))[0]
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
        """What this rank holds of the weights, their averages and the optimizer's state."""
        ema, states = find_ema(self.trainer), (state for o in self.trainer.optimizers for state in o.state.values())
        moments = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
        posthoc = (tensor for kept in callbacks_of(self.trainer, PostHocEMA) for tensor in kept.averages.values())
        return local_bytes([*self.module.parameters(), *(ema.average.values() if ema else ()), *posthoc, *moments])

    def _restart_clock(self) -> None:
        self._since, self._position = time.perf_counter(), self.module.progress.position

    def _write(self, values: dict[str, float]) -> None:
        # Lightning's own callbacks, such as EarlyStopping, watch these.
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})
        if self.trainer.is_global_zero:
            self.folder.metrics.write({"step": self.step, **values})
            for logger in self.trainer.loggers:
                logger.log_metrics(values, self.step)
