"""Optimizers and learning-rate schedules from configuration."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import nn
from torch.optim import Optimizer

from lightning_diffusion.config.build import Fraction, checked, find_class, settings_of
from lightning_diffusion.errors import UserError, first_line, require_extra
from lightning_diffusion.training.muon import Muon

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


@dataclass(frozen=True)
class Schedule:
    """A multiplier on the learning rate. It depends on how far the run is, so it has no state to lose."""

    shape: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    total_steps: PositiveInt | None = None
    final_factor: Fraction = 0.0

    @property
    def lacks_length(self) -> bool:
        return self.shape != "constant" and not self.total_steps

    def factor(self, updates: int, max_steps: int, time_spent: float | None = None) -> float:
        """For the update that follows `updates` earlier ones. The first is never zero.

        With `time_spent`, a share of the run's time, the decay follows that instead.
        """
        if updates < self.warmup_steps:
            return (updates + 1) / self.warmup_steps
        if self.shape == "constant":
            return 1.0
        steps_spent = (updates - self.warmup_steps) / max(1, (self.total_steps or max_steps) - self.warmup_steps)
        progress = min(1, steps_spent if time_spent is None else time_spent)
        left = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * left


def optimizer_factory(section: Any) -> OptimizerFactory:
    """The configured optimizer, fused where it can be."""
    values = settings_of(section, "optimizer")
    if str(section["_target_"]).startswith("bitsandbytes."):
        require_extra("An 8-bit optimizer", "8bit", "bitsandbytes")
    cls = find_class(section["_target_"], Optimizer, "optimizer")
    if cls is torch.optim.Muon:
        raise UserError("torch's Muon cannot train biases or embeddings. Use optimizer=muon.")
    arguments = checked(cls, values, "optimizer.")
    if "fused" in inspect.signature(cls).parameters and not arguments.get("foreach"):
        arguments.setdefault("fused", True)

    create: OptimizerFactory = partial(cast(Any, cls), **arguments)
    try:
        with torch.device("cpu"):  # Some work out tables of their own, even while the model has no values.
            create([torch.nn.Parameter(torch.zeros(1, 1))])
    except (ValueError, TypeError) as error:
        raise UserError(f"The optimizer.* settings are not valid: {first_line(error)}") from error
    return create


def parameter_groups(
    factory: OptimizerFactory, parameters: Iterable[nn.Parameter], blocks: Iterable[nn.Module]
) -> list[dict[str, Any]]:
    """One group, except that Muon gets the weights of the blocks' linear and convolution layers in a second."""
    if getattr(factory, "func", factory) is not Muon:
        return [{"params": list(parameters)}]
    layers = (layer for block in blocks for layer in block.modules())
    hidden = {id(layer.weight) for layer in layers if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)}
    parameters = list(parameters)
    return [{"params": [p for p in parameters if (id(p) in hidden) == flag], "hidden": flag} for flag in (False, True)]


def keep_configured_settings(optimizer: Optimizer) -> None:
    """Make loading a checkpoint restore the moments only; rates and betas remain those of the configuration."""

    load = optimizer.load_state_dict

    def load_moments_only(state: dict[str, Any]) -> None:
        pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
        load({**state, "param_groups": [{**group, "params": saved["params"]} for group, saved in pairs]})

    # Not a hook, which bitsandbytes' own `load_state_dict` would pass over.
    optimizer.load_state_dict = load_moments_only  # type: ignore[method-assign, assignment]
