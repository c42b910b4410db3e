"""A contender's side of a race: it takes as many steps as its input asks for, reports, and waits for its next turn."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion.callbacks.base import StepCallback
from lightning_diffusion.runtime.hardware import allow_tf32, peak_memory_mb
from lightning_diffusion.training.precision import resolve_precision

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mixed_precision(on_cpu: bool = False) -> torch.autocast:
    """For the baselines: what `train` would choose on a GPU, and on a CPU fp32 unless `on_cpu`."""
    allow_tf32(True)
    return torch.autocast(
        DEVICE.type, torch.bfloat16, enabled=on_cpu or resolve_precision("auto", DEVICE.type) == "bf16-mixed"
    )


def extra_memory_mb(work: Callable[[], Any]) -> float:
    """The most that tensors take during `work`, beyond what they took before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) / 2**20


class Clock:
    def __init__(self) -> None:
        self._left = self._steps = 0
        self._start = time.perf_counter()

    def tick(self, loss: Callable[[], Tensor]) -> None:
        """Call after every step. `loss` is a forward pass, for the measurements that end a race."""
        self._left -= 1
        if self._left > 0:
            return
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        _say(seconds=(time.perf_counter() - self._start) / max(1, self._steps), peak_mb=peak_memory_mb(DEVICE))
        line = sys.stdin.readline()
        if not line.strip().isdecimal():
            if line:
                _say(**_probe(loss))
            os._exit(0)
        self._left = self._steps = int(line)
        self._start = time.perf_counter()


def _probe(loss: Callable[[], Tensor]) -> dict[str, float]:
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        loss().backward()
    # The gradients now exist, so what a second pass adds is its activations.
    return {"flops": counter.get_total_flops(), "activations_mb": extra_memory_mb(lambda: loss().backward())}


def _say(**values: float) -> None:
    print(f"\n{json.dumps(values)}", flush=True)


class Turns(StepCallback):
    """Enters the `train` command in a race."""

    def __init__(self) -> None:
        self.clock = Clock()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.batch = batch

    def on_step_end(self) -> None:
        self.clock.tick(self._loss)

    def _loss(self) -> Tensor:
        with self.trainer.precision_plugin.forward_context():
            return self.module.loss(self.batch)["loss"].mean()
