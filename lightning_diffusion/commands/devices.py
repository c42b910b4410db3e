"""The `trainer.*` keys of the verbs that only run a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from lightning_diffusion.config.build import checked
from lightning_diffusion.training.hardware import allow_tf32, device_type, precision_plugin, resolve_precision


@contextmanager
def inference_device(trainer: Mapping[str, Any]) -> Iterator[torch.device]:
    """Run the block without gradients, in the configured precision, and give it its device."""

    def settings(accelerator: str = "auto", precision: int | str = "auto") -> tuple[str, str]:
        kind = device_type(accelerator)
        # Full precision by default: with less, rounding makes a seed's picture depend on the batch around it.
        return kind, resolve_precision(32 if precision == "auto" else precision, kind)

    kind, precision = settings(**checked(settings, trainer, "trainer."))
    allow_tf32(precision != "32-true")
    with torch.no_grad(), precision_plugin(precision, kind).forward_context():
        yield torch.device(kind)
