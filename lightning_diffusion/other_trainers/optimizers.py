"""Other trainers' names for optimizers and learning rate schedules."""

from collections.abc import Mapping
from typing import Any

from lightning_diffusion.other_trainers.conversion import Conversion

_ADAM = ("betas", "eps", "weight_decay")
_PRODIGY = (*_ADAM, "beta3", "d0", "d_coef", "decouple", "growth_rate", "safeguard_warmup", "use_bias_correction")
# Our name, and the arguments that it takes.
_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adam"), ("adamw", _ADAM)),
    **dict.fromkeys(("adamw8bit", "adam8bit", "adamw8", "pagedadamw8bit"), ("adamw8bit", _ADAM)),
    **dict.fromkeys(("prodigy", "prodigy8bit"), ("prodigy", (*_PRODIGY, "slice_p"))),
    "adafactor": ("adafactor", ("beta1", "clip_threshold", "decay_rate", "scale_parameter", "weight_decay")),
}
_SHAPES = {
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    **dict.fromkeys(("cosine", "cosine_with_restarts", "cosine_with_min_lr"), "cosine"),
    **dict.fromkeys(("linear", "polynomial"), "linear"),
}


def carry_optimizer(
    conversion: Conversion, key: str, kind: str, rate: float | None, arguments: Mapping[str, Any], arguments_key: str
) -> bool:
    """Sets the optimizer that the source's `key` calls `kind`. Returns whether its learning rates apply to ours."""
    kind, arguments = kind.rpartition(".")[2], dict(arguments)
    if kind not in _OPTIMIZERS:
        conversion.remarks[key] = f"{kind} is not built in, so the job has AdamW at its usual learning rate"
        conversion.remarks.update({arguments_key: ""} if arguments else {})
        return False
    ours, accepted = _OPTIMIZERS[kind]
    conversion.put("optimizer", ours)
    if "adamw" in kind:
        arguments.setdefault("weight_decay", 0.01)  # torch's default, which those trainers keep
    has_rate = not (ours == "prodigy" and (rate or 0) < 0.1)
    if ours == "adafactor":
        arguments.pop("warmup_init", None)
        if arguments.pop("relative_step", False):
            conversion.remarks[key], has_rate = "Adafactor gets a learning rate, and not relative steps", False
            arguments.pop("scale_parameter", None)
    conversion.put("optimizer.lr", rate if has_rate else None)
    for argument, value in arguments.items():
        if argument in accepted:
            conversion.put(f"optimizer.{argument}", list(value) if isinstance(value, tuple) else value)
        elif value:
            conversion.remarks[f"{arguments_key}.{argument}"] = ""
    return has_rate


def carry_schedule(conversion: Conversion, key: str, kind: str, warmup_steps: int, cycles: int | None) -> None:
    if kind not in _SHAPES:
        conversion.remarks[key] = f"there is no {kind} schedule, so the learning rate is constant"
    conversion.put("schedule.shape", _SHAPES.get(kind, "constant"))
    conversion.put("schedule.warmup_steps", 0 if kind == "constant" else warmup_steps)
    conversion.put("schedule.cycles", cycles if kind == "cosine_with_restarts" and cycles != 1 else None)
