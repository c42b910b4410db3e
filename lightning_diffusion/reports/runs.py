"""Finding run folders, and reading their settings and logs, also while they train."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from lightning_diffusion.config.compose import flatten
from lightning_diffusion.errors import UserError, first_line

MAX_POINTS = 1000  # that are read of each kind of line in a log
ELAPSED = "perf/elapsed_seconds"

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PREVIEW = re.compile(r"(.+)-(\d+)\.png")
_NUMERALS = b"0123456789.e+-"


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]  # by dotted key
    derived: set[str]  # the keys whose values follow from others
    series: dict[str, np.ndarray]  # for each logged key, rows of the step, the elapsed seconds and the value
    scores: dict[str, float] = field(default_factory=dict)  # from `evaluate`
    swept: dict[str, dict[str, Any]] = field(default_factory=dict)  # for each of those, the keys that `evaluate` swept

    @property
    def step(self) -> int:
        return max((int(rows[-1, 0]) for rows in self.series.values()), default=0)

    def previews(self) -> list[tuple[int, Path]]:
        """Returns the step and the file of the newest preview of each kind."""
        matches = ((_PREVIEW.fullmatch(path.name), path) for path in (self.folder / "previews").glob("*.png"))
        by_step = sorted((match[1], int(match[2]), path) for match, path in matches if match)
        return list({name: (step, path) for name, step, path in by_step}.values())


def is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() and ((folder / ".run-id").exists() or (folder / "metrics.jsonl").exists())


def runs_under(folder: Path, depth: int = 3) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    if depth and folder.is_dir():
        for inner in sorted(folder.iterdir()):
            # A sweep that began with one job has that job's run in its own folder, and the later ones inside.
            if not inner.name.startswith(".") and ("=" in inner.name or not is_run(folder)):
                yield from runs_under(inner, depth - 1)


def find_runs(names: Iterable[str]) -> list[Path]:
    """Returns the runs that `names` stand for: run folders, folders of them, and patterns with a `*`."""
    found: dict[Path, Path] = {}
    for name in names:
        pattern = "*".join(map(glob.escape, str(Path(name).expanduser()).split("*")))
        if not (places := sorted(glob.glob(pattern))):  # noqa: PTH207  (Path.glob takes no absolute pattern)
            raise UserError(f"{name} does not exist.")
        found.update({run.resolve(): run for place in places for run in runs_under(Path(place))})
    return list(found.values())


def _config(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.load((folder / "config.yaml").read_bytes(), _LOADER)
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {folder / 'config.yaml'}: {first_line(error)}") from error
    if not isinstance(config, dict):
        raise UserError(f"{folder / 'config.yaml'} is not a run's configuration.")
    return config


def settings_of_run(folder: Path) -> dict[str, Any]:
    return flatten(_config(folder))


def read_run(folder: Path) -> Run:
    config = _config(folder)
    derived = set(config.pop("derived", None) or ())
    return Run(folder, flatten(config), derived, _series(folder / "metrics.jsonl"))


def _series(path: Path) -> dict[str, np.ndarray]:
    points = defaultdict(list)
    for line in _thinned(path.read_bytes() if path.is_file() else b""):
        try:
            record = json.loads(line)
            place = float(record.pop("step")), float(record.get(ELAPSED, np.nan))
        except (ValueError, KeyError, TypeError, AttributeError):  # A line that a crash has damaged.
            continue
        for key, value in record.items():
            # A value that was not finite is logged as null, and must not pass for the one before it.
            points[key].append((*place, value if isinstance(value, int | float) else np.nan))
    return {key: np.array(rows) for key, rows in points.items()}


def _thinned(log: bytes) -> list[bytes]:
    """Returns up to `MAX_POINTS` evenly spaced lines of each kind, with the last one. Parsing all would take minutes.

    A kind is a line without its numerals, so the few lines with validation scores are all kept.
    """
    lines = log.split(b"\n")[:-1]  # The rest is a line that is still being written.
    if len(lines) <= MAX_POINTS:
        return lines
    kinds = defaultdict(list)
    for number, kind in enumerate(log.translate(None, _NUMERALS).split(b"\n")[:-1]):
        kinds[kind].append(number)
    kept = (number for own in kinds.values() for number in (own[0], *own[:: -(len(own) // MAX_POINTS + 1)]))
    return [lines[number] for number in sorted(set(kept))]
