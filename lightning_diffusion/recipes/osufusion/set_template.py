"""What all difficulties of a set share: timing, metadata and a background."""

import logging
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.atomic import portable_name
from lightning_diffusion.recipes.osufusion.audio_files import tags_of
from lightning_diffusion.recipes.osufusion.beatmaps.beatmap import Beatmap, Tempo
from lightning_diffusion.recipes.osufusion.beatmaps.reading import read_beatmap
from lightning_diffusion.recipes.osufusion.data.sets import open_set
from lightning_diffusion.recipes.osufusion.timing.estimation import estimate_timing

log = logging.getLogger(__name__)

_MAX_BACKGROUND_BYTES = 2**26


def given_template(path: Path) -> tuple[Beatmap, dict[str, bytes]]:
    """Returns the first map of `timing=` that has a timing point, and its background image by file name."""
    with open_set(path) as files:
        for name in files.maps():
            if not (beatmap := read_beatmap(files.text(name), name)).tempos:
                continue
            parts, backgrounds = PurePosixPath(beatmap.song.background.replace("\\", "/")).parts, {}
            if parts and (found := files.find([*name.parent.parts, *parts])):
                backgrounds[portable_name(found.name.replace(",", "_"))] = files.read(found, _MAX_BACKGROUND_BYTES)
            elif parts:
                log.warning("timing=%s lacks its background, %s.", path, beatmap.song.background)
            tempos = [tempo._replace(time=round(tempo.time)) for tempo in beatmap.tempos]
            return replace(
                beatmap, tempos=tempos, song=replace(beatmap.song, background=next(iter(backgrounds), ""))
            ), backgrounds
    raise UserError(f"timing={path} has no map with a timing point.")


def named(template: Beatmap, artist: str | None, title: str | None, song: bytes, path: Path) -> Beatmap:
    """Returns the template with an artist and a title: those given, else the template's, else the audio's tags.

    The plain fields must be ASCII, so other names are romanised for them.
    """
    from anyascii import anyascii

    def both(key: str, typed: str | None, plain: str, unicode: str, otherwise: str) -> tuple[str, str]:
        if not (plain and plain.isascii() and typed in (None, plain, unicode)):
            unicode = typed or unicode or plain or tags.get(key) or otherwise
            plain = anyascii(unicode).strip() or otherwise
            if plain != unicode.strip():
                log.warning('The %s "%s" is romanised as "%s". Check that in the editor.', key, unicode, plain)
        return plain, unicode or plain

    tags, own = tags_of(song), template.song
    artists = both("artist", artist, template.artist, own.artist_unicode, "Unknown artist")
    titles = both("title", title, template.title, own.title_unicode, path.stem)
    return replace(
        template,
        artist=artists[0],
        title=titles[0],
        song=replace(own, artist_unicode=artists[1], title_unicode=titles[1]),
    )


def heard_tempos(samples: np.ndarray, bpm: float | None) -> list[Tempo]:
    """Returns the timing points estimated from the audio, and logs them with any doubts."""
    timing = estimate_timing(samples, bpm)
    if not timing.tempos:
        log.warning("The song has too few onsets to tell its tempo, so nothing is snapped. Give bpm= to snap.")
    elif timing.doubts:
        log.warning("The timing is %s, but %s. Check it, or give timing=.", timing, ", and ".join(timing.doubts))
    else:
        log.info("The timing is %s. If that is wrong, give bpm= or timing=.", timing)
    return timing.tempos
