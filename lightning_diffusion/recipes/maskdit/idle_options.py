"""Finding the options that a subclass leaves without effect, by watching what its code uses."""

from copy import copy
from dataclasses import fields
from typing import Any

from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.maskdit.objectives import TECHNIQUE_KEYS

_GUIDANCE_KEYS = ("guidance", "guidance_rescale", "guidance_interval", "internal_guidance", "autoguidance")


def refuse_idle_training(module: Any, used: set[str]) -> None:
    """Refuses the settings of those of the module's methods that a training step has not `used`."""
    idle = [] if "loss" in used else list(filter(module.hparams.get, TECHNIQUE_KEYS))
    is_chosen = any(map(module.run.origin.chose, ("model.label_dropout", "condition_dropout")))
    if "clean_and_labels" not in used and module.hparams.label_dropout and is_chosen:
        idle.append("label_dropout")
    if idle:
        keys = " ".join(f"model.{key}={'null' if key == 'few_steps' else 0}" for key in idle)
        raise UserError(f"{type(module).__name__}.loss leaves model.{idle[0]} without effect. Give {keys}")


def watched(sampling: Any, read: set[str]) -> Any:
    """Returns a copy of the options that adds to `read` the name of each that is looked up."""

    def noting(self: Any, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(self, name)

    kind, spy = type(sampling), copy(sampling)
    object.__setattr__(spy, "__class__", type(kind.__name__, (kind,), {"__getattribute__": noting}))
    return spy


def refuse_idle_sampling(module: Any, sampling: Any, read: set[str]) -> None:
    """Refuses any guidance, and any option that differs from the run's own, which the sampler has not `read`."""
    usual = module.sampling()
    for field in fields(sampling):
        plain = field.default if field.name in _GUIDANCE_KEYS else getattr(usual, field.name)
        if field.name not in read and repr(value := getattr(sampling, field.name)) != repr(plain):
            raise UserError(f"{type(module).__name__}.run_sampler leaves {field.name}={value} without effect.")
