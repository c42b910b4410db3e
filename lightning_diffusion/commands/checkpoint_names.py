"""The ways to write `checkpoint=`, which are the same for every verb: a path, several, or a `*` pattern."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError


def entries_of(value: Any) -> list[str]:
    """Returns the entries of a list, or of a text that has commas between them."""
    words = value if isinstance(value, list) else re.sub(r"^\[(.*)\]$", r"\1", str(value).strip()).split(",")
    return [word for word in (str(word).strip().strip("'\"") for word in words) if word]


def checkpoints_named(value: Any) -> list[Path]:
    """Expands a list or `*` pattern of checkpoints. A path that exists is taken literally."""
    if not isinstance(value, list) and Path(str(value)).exists():
        return [Path(str(value))]
    paths: list[Path] = []
    for entry in entries_of(value):
        pattern = "*".join(
            map(glob.escape, str(Path(entry).expanduser() if entry.startswith("~/") else entry).split("*"))
        )
        found = sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207  (Path.glob takes no absolute pattern)
        if not found and "*" in entry:
            raise UserError(f"checkpoint={entry} matches nothing.")
        if not found and not paths and not any(Path(other).exists() for other in entries_of(value)):
            return [Path(str(value))]  # One mistyped path, which is reported as it was typed.
        paths += found or [Path(entry)]
    # `last.ckpt` is another name of a numbered checkpoint.
    unique = {(path.stat().st_dev, path.stat().st_ino) if path.exists() else path: path for path in paths}
    return sorted(unique.values(), key=paths.index) or [Path(str(value))]


def labels_of(paths: Sequence[Path]) -> list[str]:
    """Returns a label and file name for each checkpoint: its stem, after its run's name if the runs differ."""
    runs = [path.absolute().parent for path in paths]
    runs = [run.parent if run.name in ("checkpoints", "best", "loras") else run for run in runs]
    runs_differ = len(set(runs)) > 1
    names = [f"{run.name}-{path.stem}" if runs_differ else path.stem for run, path in zip(runs, paths, strict=True)]
    return names if len(set(names)) == len(names) else [f"{place}-{name}" for place, name in enumerate(names, 1)]
