"""MaskDiT's sampling options."""

from dataclasses import dataclass, fields
from typing import Literal

from lightning_diffusion.diffusion.edm_sampler import EDMSampling
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.errors import UserError


@dataclass(frozen=True, kw_only=True)
class MaskDiTSampling(EDMSampling, FlowSampling):
    """`class_idx` is a number, a name, `all` (the seed modulo the class count) or None (drawn from the seed).

    `rng="cpu"` gives a seed the same noise on every device; the original draws on the sampling `device`.
    """

    class_idx: int | str | None = None
    rng: Literal["cpu", "device"] = "cpu"

    def refuse_other_objectives_keys(self, objective: str) -> None:
        if (objective, self.solver) == ("edm", "midpoint"):
            raise UserError("solver=midpoint applies only with model.objective=flow. Use heun, euler or dpmpp_2m.")
        edm, flow = ({field.name for field in fields(options)} for options in (EDMSampling, FlowSampling))
        other, names = ("flow", flow - edm) if objective == "edm" else ("edm", edm - flow)
        for name in sorted(names):
            if getattr(self, name) != getattr(MaskDiTSampling, name):
                raise UserError(f"{name} applies only with model.objective={other}, and this model has {objective}.")
