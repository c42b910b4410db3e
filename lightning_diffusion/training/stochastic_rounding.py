"""Optimizer steps for bf16 weights, in which rounding to nearest would lose every update below 1/512 of a weight.

A few weights at a time are stepped in float32, and then rounded up or down at random so that the mean is right (Zamirai
et al., 2020). So are their moments, which would otherwise stall too.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime.sharding import local

_VALUES_AT_ONCE = 2**24
# The packages of optimizers whose step for one weight does not depend on the others'.
_SEPARABLE = ("torch.optim.", "bitsandbytes.", "lightning_diffusion.")


def round_stochastically(optimizer: Optimizer, step_number: Callable[[], int]) -> None:
    """Makes `optimizer.step` round stochastically. It is seeded by the step, so ranks agree and resuming is exact."""
    if not type(optimizer).__module__.startswith(_SEPARABLE) or isinstance(optimizer, torch.optim.LBFGS):
        name = type(optimizer).__name__
        raise UserError(f"{name} cannot round stochastically, so bf16-true would lose small updates. Use bf16-mixed.")
    plain_step = optimizer.step

    @wraps(plain_step)
    def step(closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        everyone = [group["params"] for group in optimizer.param_groups]
        devices = {local(weights[0]).device for weights in everyone if weights} - {torch.device("cpu")}
        gpus = [device for device in devices if device.type == "cuda"]
        try:
            for group in optimizer.param_groups:
                group["params"] = []
            with torch.random.fork_rng(gpus):
                # A step on the host leaves the GPUs' generators alone.
                (torch.manual_seed if devices else torch.default_generator.manual_seed)(step_number())
                for group, weights in zip(optimizer.param_groups, everyone, strict=True):
                    for some in _portions([weight for weight in weights if weight.grad is not None]):
                        _step_in_float32(optimizer, plain_step, group, some)
        finally:
            for group, weights in zip(optimizer.param_groups, everyone, strict=True):
                group["params"] = weights
        return loss

    optimizer.step = step  # type: ignore[method-assign]


def _portions(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    some: list[Tensor] = []
    size = 0
    for weight in weights:
        if some and size + weight.numel() > _VALUES_AT_ONCE:
            yield some
            some, size = [], 0
        some.append(weight)
        size += weight.numel()
    if some:
        yield some


@torch.no_grad()
def _step_in_float32(
    optimizer: Optimizer, step: Callable[[], Any], group: dict[str, Any], weights: list[Tensor]
) -> None:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value

    group["params"] = copies = [widened(weight) for weight in weights]
    for weight, copy in zip(weights, copies, strict=True):
        copy.grad = widened(weight.grad)
        optimizer.state[copy] = {name: widened(value) for name, value in optimizer.state[weight].items()}
    step()
    group["params"] = []
    for weight, copy in zip(weights, copies, strict=True):
        if copy is not weight:
            weight.copy_(rounded(copy))
            # torch restores every moment in its weight's type, so one kept in float32 would not survive a resume.
            optimizer.state[weight] = {
                name: rounded(value) if name != "step" and _is_torchs_moment(optimizer, value) else value
                for name, value in optimizer.state.pop(copy).items()
            }


def _is_torchs_moment(optimizer: Optimizer, value: Any) -> bool:
    own_format = type(optimizer).__module__.startswith("bitsandbytes.")
    return isinstance(value, Tensor) and value.dtype == torch.float32 and not own_format


def rounded(values: Tensor) -> Tensor:
    """Rounds float32 `values` to bf16 stochastically, overwriting them.

    bf16 is the upper half of a float32, so noise in the lower half carries into it with the right probability.
    """
    bits = local(values).view(torch.int32)
    bits.add_(torch.empty_like(bits).random_(2**16)).bitwise_and_(-(2**16))
    return values.bfloat16()
