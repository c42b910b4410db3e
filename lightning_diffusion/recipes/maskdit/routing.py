"""Token routing (TREAD; Krause et al., 2025): in training, some tokens bypass the middle blocks."""

from typing import NamedTuple

from torch import Tensor

from lightning_diffusion.errors import UserError


class Route(NamedTuple):
    span: range  # the encoder blocks that the other tokens bypass
    kept: Tensor  # (B, k): which of the encoder's patch tokens go through them


def route_span(depth: int, start: int | None, end: int | None) -> range:
    """Returns blocks `start` to `end`, inclusive. By default two precede and three follow, or fewer below depth 12."""
    start = min(2, max(1, depth // 6)) if start is None else start
    end = depth - 1 - min(3, max(1, depth // 4)) if end is None else end
    if not start <= end < depth - 1:
        raise UserError(
            f"Tokens cannot bypass blocks {start} to {end} of {depth}. model.route_start may not exceed "
            "model.route_end, which a block must follow. Change those, or raise model.depth."
        )
    return range(start, end + 1)
