"""Muon (Jordan et al., 2024) for hidden weights, with AdamW for the rest, as one optimizer.

torch's own Muon takes matrices alone, one at a time, unsharded and in bf16, which most CPUs emulate very slowly.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from lightning_diffusion.runtime import ranks
from lightning_diffusion.runtime.sharding import local, own_rows, whole

Decay = Annotated[float, Field(ge=0, lt=1)]

_QUINTIC = (3.4445, -4.775, 2.0315)
_STACK_VALUES = 2**24


def orthogonalize(matrices: Tensor, steps: int = 5) -> Tensor:
    """Brings the singular values of (N, rows, columns) matrices near 1: X ← (a + b·G + c·G²)·X, with G = X·Xᵀ."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, steps).mT
    x = matrices.float()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    # For a wide X it is cheaper to multiply several steps' factors first, as far as the precision of G allows.
    at_once = 5 if not x.is_cuda and x.shape[2] > 1.5 * x.shape[1] else 1
    for done in range(0, steps, at_once):
        gram = x @ x.mT
        product = factor = _factor(gram)
        for _ in range(min(at_once, steps - done) - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        x = product @ x
    return x


def _factor(gram: Tensor) -> Tensor:
    a, b, c = _QUINTIC
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


class Muon(Optimizer):
    """An optimizer that orthogonalises the updates of groups with `hidden` set, and uses AdamW for the others.

    A convolution kernel counts as a matrix with a row per output channel. The hidden groups' learning rate is
    multiplied by 0.2·√max(rows, columns), which gives updates of AdamW's size (Liu et al., 2025).
    Under torch.distributed the ranks share the orthogonalisation, so they need the same gradients or shards of them.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegativeFloat = 1e-4,
        momentum: Decay = 0.95,
        ns_steps: PositiveInt = 5,
        betas: tuple[Decay, Decay] = (0.9, 0.999),
        eps: PositiveFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "ns_steps": ns_steps, "betas": betas, "eps": eps}
        # `fused` tells torch to restore the step counts to the weights' device.
        super().__init__(params, {**settings, "weight_decay": weight_decay, "hidden": False, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon if group["hidden"] else self._adamw)(weights, group)
        return loss

    def _moments(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [local(self.state[weight][name]) for weight in weights]

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = torch.zeros((), device=weight.device)
        adamw(
            [local(weight) for weight in weights],
            _gradients(weights),
            self._moments(weights, "exp_avg"),
            self._moments(weights, "exp_avg_sq"),
            [],
            [self.state[weight]["step"] for weight in weights],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("lr", "eps", "weight_decay")},
        )

    def _muon(self, hidden: list[Tensor], group: dict[str, Any]) -> None:
        rate, momentum = group["lr"], group["momentum"]
        for weights in _stacks(hidden):
            first, parts = weights[0], [local(weight) for weight in weights]
            gradients, buffers = _gradients(weights), self._moments(weights, "momentum_buffer")
            torch._foreach_lerp_(buffers, gradients, 1 - momentum)
            nesterov = whole(torch.stack(torch._foreach_lerp(gradients, buffers, momentum)), first).flatten(2)
            updates = _shared_out(nesterov, group["ns_steps"]).reshape(-1, *first.shape)
            if group["weight_decay"]:
                torch._foreach_mul_(parts, 1 - rate * group["weight_decay"])
            mine = own_rows(updates, first).to(parts[0].device, first.dtype).unbind()
            torch._foreach_add_(parts, mine, alpha=-rate * 0.2 * math.sqrt(max(nesterov.shape[1:])))


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [local(weight.grad) for weight in weights if weight.grad is not None]


def _stacks(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields lists of weights of one shape and dtype, short enough that their copies take little memory."""
    alike = defaultdict(list)
    for weight in weights:
        alike[weight.shape, weight.dtype].append(weight)
    for (shape, _), members in alike.items():
        count = ranks.world_size() * max(1, _STACK_VALUES // shape.numel() // ranks.world_size())
        for start in range(0, len(members), count):
            yield members[start : start + count]


def _shared_out(matrices: Tensor, steps: int) -> Tensor:
    """Runs `orthogonalize` with the matrices divided equally among the ranks, and gathers the results."""
    if ranks.world_size() == 1:
        return orthogonalize(matrices, steps)
    share = -(-len(matrices) // ranks.world_size())
    chosen = (torch.arange(share, device=matrices.device) + ranks.rank() * share) % len(matrices)
    mine = orthogonalize(matrices[chosen], steps).contiguous()
    shares = mine.new_empty(ranks.world_size(), *mine.shape)
    dist.all_gather(list(shares), mine)
    return shares.flatten(0, 1)[: len(matrices)]
