"""Star ratings by rosu-pp-py, and the five numbers that the model is conditioned on."""

import numpy as np

from lightning_diffusion.errors import UserError, first_line
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, Difficulty
from lightning_diffusion.recipes.osufusion.beatmaps.decoding import decode
from lightning_diffusion.recipes.osufusion.beatmaps.tempo import PLACEHOLDER
from lightning_diffusion.recipes.osufusion.beatmaps.writing import write_beatmap

MAX_STARS = 20


def context_of(settings: Difficulty, stars: float) -> np.ndarray:
    """Returns the conditioning vector: CS, AR, OD, HP and the star rating, each scaled to ±1."""
    return np.array([*(value / 5 - 1 for value in settings), min(max(stars, 0), MAX_STARS) / 10 - 1], np.float32)


def from_context(context: np.ndarray) -> tuple[Difficulty, float]:
    values = context.tolist()
    return Difficulty(*(round(5 * (value + 1), 4) for value in values[:4])), 10 * (values[4] + 1)


def rate(text: str, name: object = "the map") -> tuple[Difficulty, float]:
    """Returns the difficulty settings and the star rating, without mods, of an .osu file's text."""
    import rosu_pp_py

    try:
        parsed = rosu_pp_py.Beatmap(content=text)
    except rosu_pp_py.ParseError as error:
        raise UserError(f"Cannot rate {name}: {first_line(error)}.") from error
    return Difficulty(parsed.cs, parsed.ar, parsed.od, parsed.hp), rosu_pp_py.Difficulty().calculate(parsed).stars


def stars_of(signal: np.ndarray, settings: Difficulty) -> float:
    """Returns the star rating of the map that the signal decodes to, without snapping."""
    return rate(write_beatmap(Beatmap(decode(signal), [PLACEHOLDER], settings)))[1]
