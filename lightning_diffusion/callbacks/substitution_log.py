"""The log of unreadable examples, and of the examples that were substituted for them."""

import json
import logging
from dataclasses import asdict
from typing import Any

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.checkpoint.run_folder import MetricsFile

log = logging.getLogger(__name__)


class SubstitutionLog(StepCallback):
    def __init__(self, file: MetricsFile) -> None:
        self.file = file
        self._reported: set[str] = set()

    def on_fit_start(self, *args: Any) -> None:
        if self.trainer.is_global_zero and self.file.path.exists():
            self.file.rewind(self.step)

    def on_train_batch_start(self, *args: Any) -> None:
        self._write(self.step + 1)

    def on_validation_end(self, *args: Any) -> None:
        self._write(self.step)

    def _write(self, step: int) -> None:
        data = self.module.run.data
        made, data.substitutions = data.substitutions, []
        if not self.trainer.is_global_zero:
            return
        for one in made:
            with self.file.path.open("a") as file:
                file.write(json.dumps({"step": step, **asdict(one)}) + "\n")
            if one.reason not in self._reported:
                self._reported.add(one.reason)
                log.warning("%s\nOther examples stand in for it, as %s records.", one.reason, self.file.path)
