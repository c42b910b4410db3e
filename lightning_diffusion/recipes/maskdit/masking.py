"""How many patches are dropped as training goes on."""

import math
from collections.abc import Mapping
from typing import Literal

from lightning_diffusion.errors import UserError

MaskSchedule = Literal["constant", "linear", "exp", "cosine2", "cosine3", "cosine4", "cosine5", "cosine6"]


def scheduled_ratio(schedule: MaskSchedule, progress: float, ratio: float, minimum: float) -> float:
    """Returns the mask ratio minimum + (ratio − minimum)·g(progress). As upstream, `linear` rises; others fall."""
    if schedule == "constant":
        return ratio
    if schedule == "linear":
        weight = progress
    elif schedule == "exp":
        weight = math.exp(-7 * progress)
    else:
        weight = math.cos(math.pi * progress / 2) ** int(schedule[-1])
    return minimum + (ratio - minimum) * weight


def kept_tokens(tokens: int, ratio: float) -> int:
    return int(tokens * (1 - ratio))


def check_ratios(tokens: int, ratios: Mapping[str, float]) -> None:
    """Refuses ratios that leave no patch. Each `model.*` ratio applies to the patches that the one before it kept."""
    for key, ratio in ratios.items():
        if not kept_tokens(tokens, ratio):
            raise UserError(
                f"model.{key}={ratio} keeps none of the {tokens} patches. "
                "Lower it or model.patch, or raise data.resolution."
            )
        tokens = kept_tokens(tokens, ratio)
