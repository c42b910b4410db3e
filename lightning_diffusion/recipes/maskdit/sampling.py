"""MaskDiT's sampling options, and the solver that each objective takes them to."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from lightning_diffusion.config.build import TimeShift
from lightning_diffusion.diffusion import edm, flow
from lightning_diffusion.diffusion.samplers import EDMSampling, sample_edm
from lightning_diffusion.errors import UserError

Objective = Literal["edm", "flow"]

_ONLY_FOR = {"edm": {field.name for field in fields(EDMSampling)} - {"steps", "solver"}, "flow": {"mu"}}


@dataclass(frozen=True, kw_only=True)
class MaskDiTSampling(EDMSampling):
    """`class_idx` is a number, a name, `all` (the seed modulo the class count) or None (drawn from the seed).

    `rng="cpu"` gives a seed the same noise on every device; the original draws on the sampling `device`.
    `mu` shifts a flow model's steps towards the noise.
    """

    solver: flow.Solver = "heun"  # type: ignore[assignment]
    guidance: float = 1.0
    class_idx: int | str | None = None
    rng: Literal["cpu", "device"] = "cpu"
    mu: TimeShift = 0.0


def check_options(sampling: MaskDiTSampling, objective: Objective) -> None:
    other = "flow" if objective == "edm" else "edm"
    if (objective, sampling.solver) == ("edm", "midpoint"):
        raise UserError("solver=midpoint applies only with model.objective=flow. Use heun or euler.")
    for name in sorted(_ONLY_FOR[other]):
        if getattr(sampling, name) != getattr(MaskDiTSampling, name):
            raise UserError(f"{name} applies only with model.objective={other}, and this model has {objective}.")


def solve(
    objective: Objective,
    network: edm.Network,
    noise: Tensor,
    fresh_noise: Callable[[], Tensor],
    sampling: MaskDiTSampling,
) -> Tensor:
    """Samples from unit `noise`, which is on the network's device. Equal `steps` and `solver` cost the same."""
    check_options(sampling, objective)
    device = noise.device

    def each(value: float) -> Tensor:
        return torch.full((len(noise),), value, device=device)

    if objective == "flow":
        times = flow.flow_times(sampling.steps, sampling.mu)
        return flow.integrate(lambda x, t: network(x, each(t)).float(), noise.float(), times, sampling.solver)

    home = torch.device("cpu") if device.type == "mps" else device  # Apple GPUs have no float64.

    def denoiser(x: Tensor, sigma: float) -> Tensor:
        return edm.denoise(network, x.float().to(device), each(sigma)).to(home)

    return sample_edm(denoiser, noise.to(home), lambda: fresh_noise().to(home), sampling)
