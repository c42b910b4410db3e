"""The difficulties that one command asks for, with their settings and names."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Difficulty
from lightning_diffusion.recipes.osufusion.beatmaps.rating import context_of

_UPSTREAM = Difficulty(cs=4, ar=9.5, od=9.5, hp=4)
# The usual settings by star rating, within the ranking criteria's guidelines for each level.
_USUAL = {
    1.5: Difficulty(3, 4, 2.5, 2),
    2.3: Difficulty(3.2, 5.5, 4, 3.5),
    3.3: Difficulty(3.7, 7.5, 6, 5),
    4.6: Difficulty(4, 9, 8, 5.5),
    6.0: Difficulty(4, 9.5, 9, 5.5),
    8.0: Difficulty(4.2, 10, 10, 6),
}
_NAMES, _THRESHOLDS = ("Easy", "Normal", "Hard", "Insane", "Expert", "Expert+"), (2, 2.7, 4, 5.3, 6.5)


@dataclass(frozen=True)
class Tier:
    """One requested difficulty: its star rating, its settings and its name in a spread."""

    stars: float
    settings: Difficulty
    name: str = ""  # empty outside a spread

    @property
    def context(self) -> np.ndarray:
        return context_of(self.settings, self.stars)

    def version(self, prefix: str | None, seed: int) -> str:
        if not self.name:
            return f"{prefix or 'Seed'} {seed}"
        return " ".join(filter(None, [prefix, self.name, f"(seed {seed})" if seed else ""]))


def levels_of(stars: float | Sequence[float], given: Sequence[float | None]) -> list[Tier]:
    """Returns a difficulty for each star rating. `given` holds CS, AR, OD and HP, with None for those left unset."""

    def completed(defaults: Sequence[float]) -> Difficulty:
        return Difficulty(*(usual if own is None else own for own, usual in zip(given, defaults, strict=True)))

    if not isinstance(stars, Sequence):
        return [Tier(stars, completed(_UPSTREAM))]
    names = {one: _NAMES[bisect_right(_THRESHOLDS, one)] for one in stars}
    return [
        Tier(
            one,
            completed(
                [round(float(np.interp(one, list(_USUAL), column)), 1) for column in zip(*_USUAL.values(), strict=True)]
            ),
            f"{name} {one:g}" if list(names.values()).count(name) > 1 else name,
        )
        for one, name in names.items()
    ]
