"""The monitored metric, and the checkpoints that scored best on it."""

import logging
import math
from collections.abc import Mapping

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.callbacks.checkpointer import Checkpointer
from lightning_diffusion.callbacks.reporter import Reporter
from lightning_diffusion.checkpoint.folder import (
    BEST,
    LAST,
    link_checkpoint,
    numbered_checkpoints,
    remove_checkpoint,
    step_name,
)
from lightning_diffusion.config.schema import MonitorMode
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.runtime import ranks
from lightning_diffusion.training.lightning_internals import callbacks_of

log = logging.getLogger(__name__)

_ALWAYS = (
    *("step", "train/loss", "train/grad_norm", "train/lr", "train/examples", "train/skipped_steps"),
    *("perf/examples_per_second", "perf/peak_memory_mb", "perf/state_memory_mb"),
)


class Monitor(StepCallback):
    """Checks at the start that the metric `name` is logged, and links the `keep` best checkpoints into `best/`."""

    def __init__(self, reporter: Reporter, name: str | None, mode: MonitorMode, keep: int) -> None:
        self.reporter, self.name, self.mode, self.keep = reporter, name, mode, keep
        self.folder = reporter.folder
        self._kept: dict[int, float] | None = None  # the cost of each kept step; lower is better

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self.module
        scores = [name for evaluation in self.reporter.evaluations for name in evaluation.names()]
        known = {*_ALWAYS, *scores, *(f"train/{name}" for name in module.logged_terms)}
        # What a user's own classes will log cannot be known.
        parts = [module, *callbacks_of(trainer, Callback)]
        complete = all(type(part).__module__.startswith("lightning_diffusion.") or _watches(part) for part in parts)

        def missing(name: str | None) -> str | None:
            if name is None or name in known or not (complete or name in ("val/loss", "val/loss_ema")):
                return None
            needs = " Scores need validation data, and eval_every above 0." if name.startswith("val/") else ""
            return f"monitor={name} is never logged.{needs} {suggestion(name, known)}"

        if problem := missing(self.name):
            raise UserError(problem)
        for watcher in filter(_watches, parts):
            if problem := missing(vars(watcher)["monitor"]):
                log.warning("%s's %s", type(watcher).__name__, problem)
        self.name = self.name or ("val/loss" if "val/loss" in known else "train/loss")
        if self.mode == "auto":
            self.mode = "max" if self.name.removeprefix("val/") in module.preview_scores else "min"
        if self.keep:
            self.reporter.listeners.append(self._consider)

    def _consider(self, values: Mapping[str, float]) -> None:
        if ranks.highest(self.trainer.is_global_zero and self.name in values and self._is_among_the_best(values)):
            # Save now: resuming from an earlier step would erase this best checkpoint's score from the log.
            callbacks_of(self.trainer, Checkpointer)[0].save()
            if self.trainer.is_global_zero:
                self._link()

    def _cost(self, values: Mapping[str, float]) -> float:
        value = values.get(str(self.name))
        return math.inf if value is None or not math.isfinite(value) else -value if self.mode == "max" else value

    def _is_among_the_best(self, values: Mapping[str, float]) -> bool:
        if self._kept is None:
            present = {path.name for path in numbered_checkpoints(self.folder.best)}
            lines = (line for line in self.folder.metrics.lines() if step_name(line["step"]) in present)
            self._kept = {line["step"]: self._cost(line) for line in lines if self.name in line}
        cost = self._cost(values)
        if (
            cost == math.inf
            or sum(other <= cost for step, other in self._kept.items() if step != self.step) >= self.keep
        ):
            return False
        self._kept[self.step] = cost
        return True

    def _link(self) -> None:
        kept, best = self._kept or {}, self.folder.best
        order = sorted(kept, key=lambda step: (kept[step], step))
        numbered = self.folder.checkpoints / step_name(self.step)
        link_checkpoint(numbered if numbered.exists() else numbered.with_name(LAST), best / numbered.name)
        link_checkpoint(best / step_name(order[0]), best / BEST)
        for step in order[self.keep :]:
            remove_checkpoint(best / step_name(step))
            del kept[step]


def _watches(part: object) -> bool:
    return isinstance(part, EarlyStopping | ModelCheckpoint)
