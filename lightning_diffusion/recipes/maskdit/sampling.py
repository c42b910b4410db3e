"""MaskDiT's sampling options, and its three kinds of guidance."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_diffusion.diffusion.ddpm import DDPMSampling
from lightning_diffusion.diffusion.edm_sampler import EDMSampling
from lightning_diffusion.diffusion.flow import FlowSampling
from lightning_diffusion.diffusion.guidance import GuidableNetwork, Guide, combine
from lightning_diffusion.diffusion.samplers import SamplerOptions
from lightning_diffusion.errors import UserError

NULL_CLASS = -1


@dataclass(frozen=True, kw_only=True)
class MaskDiTSampling(EDMSampling, FlowSampling, DDPMSampling):
    """The sampling options of MaskDiT.

    Args:
        class_idx: A class name or number, −1 for none, or `all` (seed modulo class count); by default drawn by seed.
        rng: Where noise is drawn. `cpu` gives a seed the same noise on every device; Anima-Lab/MaskDiT uses `device`.
        internal_guidance: The scale of guidance away from the network's early output; 1 turns it off.
        autoguidance: The scale of guidance away from the prediction of `weak_model`.
        weak_model: The weaker model for `autoguidance`, such as an early checkpoint of the same run.
    """

    class_idx: int | str | None = None
    rng: Literal["cpu", "device"] = "cpu"
    internal_guidance: float = 1.0
    autoguidance: float | None = None
    weak_model: Path | None = None

    @property
    def weak_scale(self) -> float:
        return 1.0 if self.autoguidance is None else self.autoguidance

    @property
    def is_guided(self) -> bool:
        return (self.guidance, self.internal_guidance, self.weak_scale) != (1, 1, 1)

    def check_guidance(self, classes: int, has_early_output: bool) -> None:
        if not classes and (self.class_idx is not None or self.guidance != 1):
            raise UserError("This model is unconditional, so it takes neither class_idx nor a guidance other than 1.")
        if self.internal_guidance != 1 and not has_early_output:
            raise UserError("internal_guidance needs a model that was trained with model.internal_weight=0.5.")
        if self.autoguidance is None and self.weak_model:
            raise UserError("weak_model needs a scale, such as autoguidance=1.5.")
        if self.weak_scale != 1 and self.weak_model is None:
            raise UserError("autoguidance needs weak_model=, such as an early checkpoint of the same run.")
        if self.guidance_rescale and self.guidance == 1 and self.is_guided:
            raise UserError("guidance_rescale applies only to classifier-free guidance. Give guidance= too.")

    def refuse_other_objectives_keys(self, objective: object) -> None:
        if not isinstance(objective, str):  # A user's own may read any.
            return
        if (objective, self.solver) == ("edm", "midpoint"):
            raise UserError("solver=midpoint applies only with model.objective=flow. Use heun, euler or dpmpp_2m.")
        shared = {field.name for field in fields(SamplerOptions)}
        for other, options in (("edm", EDMSampling), ("flow", FlowSampling), ("ddpm", DDPMSampling)):
            for name in sorted({field.name for field in fields(options)} - shared):
                if other != objective and getattr(self, name) != getattr(MaskDiTSampling, name):
                    raise UserError(
                        f"{name} applies only with model.objective={other}, and this model has {objective}."
                    )


def guidable(
    network: nn.Module, weak: nn.Module | None, labels: Tensor, sampling: MaskDiTSampling, extra: Tensor | None = None
) -> GuidableNetwork:
    """Returns the network with its labels and its guidance bound.

    Internal guidance (arXiv 2512.24176) applies first, then autoguidance (Karras et al., 2024), then classifier-free
    guidance.
    """
    both = torch.cat([labels, torch.full_like(labels, NULL_CLASS)])

    def predict(x: Tensor, time: Tensor, copies: int, **options: bool) -> Tensor:
        further = {} if extra is None else {"extra": extra.repeat(copies, 1)}
        return network(
            torch.cat([x] * copies), torch.cat([time] * copies), both[: copies * len(x)], **options, **further
        )

    def run(x: Tensor, time: Tensor, guide: Guide | None) -> Tensor:
        if guide is None:
            return predict(x, time, 1)
        copies, channels = 1 + (sampling.guidance != 1), x.shape[1]
        if sampling.internal_guidance == 1:
            output = predict(x, time, copies).float()
        else:
            final, early = predict(x, time, copies, early=True).float()
            output = combine(final, early, sampling.internal_guidance)
        # A learnt variance, in further channels, is not guided.
        cond, variance = output[: len(x), :channels], output[: len(x), channels:]
        if weak is not None:
            cond = combine(cond, weak(x, time, labels).float()[:, :channels], sampling.weak_scale)
        return torch.cat([guide(cond, output[len(x) :, :channels]) if copies > 1 else cond, variance], 1)

    return run
