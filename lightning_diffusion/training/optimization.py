"""Optimizers and learning-rate schedules from configuration."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_diffusion.config.build import checked, find_class, settings_of
from lightning_diffusion.errors import UserError, first_line, require_extra
from lightning_diffusion.runtime.sharding import local
from lightning_diffusion.training.muon import Muon

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


def optimizer_factory(section: Any) -> OptimizerFactory:
    """Returns a function that builds the configured optimizer, fused where it can be."""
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
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        raise UserError(f"The optimizer.* settings are not valid: {first_line(error)}") from error
    return create


def parameter_groups(
    factory: OptimizerFactory, parameters: Iterable[nn.Parameter], blocks: Iterable[nn.Module]
) -> list[dict[str, Any]]:
    """Returns one parameter group, or for Muon a second with the blocks' linear and convolution weights."""
    if getattr(factory, "func", factory) is not Muon:
        return [{"params": list(parameters)}]
    layers = (layer for block in blocks for layer in block.modules())
    hidden = {id(layer.weight) for layer in layers if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)}
    parameters = list(parameters)
    return [{"params": [p for p in parameters if (id(p) in hidden) == flag], "hidden": flag} for flag in (False, True)]


def keep_configured_settings(optimizer: Optimizer) -> None:
    """Makes loading a checkpoint restore only the running state, so the hyperparameters stay as configured."""
    load, arguments = optimizer.load_state_dict, inspect.signature(type(optimizer)).parameters

    def load_running_state(state: dict[str, Any]) -> None:
        pairs = zip(optimizer.param_groups, state["param_groups"], strict=True)
        groups = [
            {**group, **{key: value for key, value in saved.items() if key not in arguments or key == "params"}}
            for group, saved in pairs
        ]
        load({**state, "param_groups": groups})

    # Not a hook, which bitsandbytes' own `load_state_dict` would pass over.
    optimizer.load_state_dict = load_running_state  # type: ignore[method-assign, assignment]


def keeps_an_average(optimizer: Any) -> bool:
    """Returns whether the optimizer is schedule-free (Defazio et al., 2024): its `eval()` swaps in averaged weights."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


def put_in_training_mode(optimizer: Any) -> None:
    if keeps_an_average(optimizer):
        optimizer.train()


@contextmanager
def optimizers_average(optimizers: Sequence[Any]) -> Iterator[None]:
    """Swaps in schedule-free optimizers' averaged weights, then restores the live ones exactly (`train()` rounds)."""
    averaging = list(filter(keeps_an_average, optimizers))
    weights = [local(weight) for one in averaging for group in one.param_groups for weight in group["params"]]
    live = [weight.clone() for weight in weights]
    try:
        for optimizer in averaging:
            optimizer.eval()
        yield
    finally:
        for optimizer in averaging:
            optimizer.train()
        for weight, before in zip(weights, live, strict=True):
            weight.copy_(before)
