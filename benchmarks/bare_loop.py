"""The baseline for the trainer's overhead: our module, optimizer and average, alone, on batches in memory."""

import json
import sys
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from benchmarks.turns import DEVICE, Clock, mixed_precision
from lightning_diffusion import MaskDiTData, MaskDiTModule
from lightning_diffusion.data.stream import Stream
from lightning_diffusion.runtime.hardware import keep_freed_memory


def train(size: dict[str, Any], batch: int, root: str, classes: int) -> None:
    keep_freed_memory()
    data = MaskDiTData(root)
    module = MaskDiTModule(4, data.dataset.train.shape[-1], classes, patch=2, **size).to(DEVICE)
    plans = islice(Stream(data.order(batch, 0), 0, batch), 4)
    batches = cycle([data.splits[0].batch(plan).to(DEVICE) for plan in plans])
    optimizer, clock = module.configure_optimizers(), Clock()
    weights = [parameter.detach() for parameter in module.parameters()]
    average = [weight.clone() for weight in weights]

    def loss() -> Tensor:
        with mixed_precision():
            return module.loss(next(batches))["loss"].mean()

    while True:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        torch._foreach_lerp_(average, weights, 1e-4)
        clock.tick(loss)


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
