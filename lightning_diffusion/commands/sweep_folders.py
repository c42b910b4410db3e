"""Naming a sweep's folders by their jobs' values, so that a sweep can grow without training anything again."""

import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from omegaconf import OmegaConf

from lightning_diffusion.errors import UserError
from lightning_diffusion.reports.runs import settings_of_run

_LONGEST = 100


def job_folder(sweep: Path, settings: Sequence[str], words: Sequence[str]) -> Path:
    """Returns the folder of the job with the swept `settings`, among all of its `words`.

    A folder that is there already may have a shorter name, from when one of the keys had a single value.
    """
    text = ",".join(sorted(settings))
    name = _safe(text)[:_LONGEST]
    if name != text or name.endswith("."):  # Other values could give the same name.
        name += f"-{sha256(text.encode(errors='replace')).hexdigest()[:8]}"
    if (sweep / name).exists() or not sweep.is_dir():
        return sweep / name
    return next((folder for folder in sorted(sweep.iterdir()) if _holds(folder, settings, words)), sweep / name)


def _safe(text: str) -> str:
    return re.sub(r"[^\w.,=+-]+", "_", text)


def _holds(folder: Path, settings: Sequence[str], words: Sequence[str]) -> bool:
    """Returns whether the job has each value in the folder's name, and the folder's run has the job's other values."""
    named = set(re.split(r",(?=[\w./]+=)", re.sub(r"^\d+-|-[0-9a-f]{8}$", "", folder.name)))
    if not named <= set(map(_safe, words)):
        return False
    with suppress(UserError):
        stored = settings_of_run(folder)
        others = [word.partition("=") for word in settings if _safe(word) not in named or _safe(word) != word]
        return all(stored.get(key, ...) == OmegaConf.from_dotlist([f"a={value}"]).a for key, _, value in others)
    return False
