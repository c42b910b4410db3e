"""Seed lists as users write them."""

import re
from collections.abc import Sequence

from lightning_diffusion.errors import UserError

MAX_SEEDS = 1_000_000

Seeds = int | str | Sequence[int | str]


def parse_seeds(seeds: Seeds, key: str = "seeds") -> list[int]:
    """Expands `7`, `0-63`, `1,5,10-12` or a list of those, keeping the order and dropping repeats."""
    text = str(seeds) if isinstance(seeds, int | str) else ",".join(map(str, seeds))
    spans = []
    for part in filter(None, re.split(r"[\s,;]+", re.sub(r"\s*[-–]\s*", "-", text.strip().strip("[]")))):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip("'\""))
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise UserError(f"{key}: cannot read {part!r}. Write seeds from 0 upwards, as in 7, 0-63 or 1,5,10-12.")
        spans.append(span)
    count = sum(map(len, spans))
    if not 0 < count <= MAX_SEEDS:
        raise UserError(f"{key} names {count:,} seeds; give between 1 and {MAX_SEEDS:,}.")
    return list(dict.fromkeys(seed for span in spans for seed in span))
