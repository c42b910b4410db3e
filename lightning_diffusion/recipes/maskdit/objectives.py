"""Building the objective that the `model.*` keys describe."""

from collections.abc import Mapping
from typing import Any

from lightning_diffusion.config.build import build
from lightning_diffusion.diffusion.ddpm import DDPM
from lightning_diffusion.diffusion.edm import EDM
from lightning_diffusion.diffusion.flow import CleanFlow, Flow
from lightning_diffusion.diffusion.learnt_variance import LearntVarianceDDPM, linear_alpha_bars
from lightning_diffusion.diffusion.objective import Objective
from lightning_diffusion.errors import UserError

# They are terms of the loss under EDM and under a flow, and of no other.
TECHNIQUE_KEYS = ("mask_ratio", "mask_ratio_min", "route_ratio", "repa_weight", "internal_weight", "few_steps")


def objective_of(settings: Mapping[str, Any]) -> Objective:
    name = settings["objective"]
    for key, usual in (("prediction", "velocity"), ("time_distribution", "logit_normal")):
        if settings[key] != usual and name != "flow":
            raise UserError(f"model.{key}={settings[key]} needs model.objective=flow.")
    if settings["learn_variance"] and name != "ddpm":
        raise UserError("model.learn_variance needs model.objective=ddpm.")
    given = {"mean": settings["noise_mean"], "deviation": settings["noise_std"]}
    noise = {key: value for key, value in given.items() if value is not None}
    if name == "edm":
        return EDM(**noise)
    if name == "flow":
        flow = (Flow if settings["prediction"] == "velocity" else CleanFlow)(**noise)
        if settings["time_distribution"] == "uniform":
            if "deviation" in noise:
                raise UserError("model.noise_std is for model.time_distribution=logit_normal.")
            flow.uniform, flow.mean = True, noise.get("mean", 0.0)
        return flow
    idle = [*filter(settings.get, TECHNIQUE_KEYS), *(["noise_mean or noise_std"] if noise else [])]
    if idle:
        raise UserError(f"model.{idle[0]} needs model.objective=edm or flow, and would have no effect.")
    if name == "ddpm":
        return (LearntVarianceDDPM if settings["learn_variance"] else DDPM)(linear_alpha_bars().float())
    return build(name, Objective, "model.objective")
