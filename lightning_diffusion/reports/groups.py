"""Grouping the runs that differ only in their seed, and each group's mean and spread."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_diffusion.reports.runs import ELAPSED, MAX_POINTS, Run

# Keys that say where a run is kept or how it is launched, and not what it trains.
_PLACES = ("run_dir", "schema", "logger", "hydra", "allow_changes", "trust", "required", "path_keys", "data.overrides")
_BOOKKEEPING = ("train/examples", "train/lr", "perf/unix_time", "perf/state_memory_mb")
_MOST_KEYS = 6


class Score(NamedTuple):
    mean: float
    deviation: float | None  # the sample standard deviation, of two runs or more

    @classmethod
    def of(cls, values: Sequence[float]) -> "Score":
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)


class Curve(NamedTuple):
    along: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray


@dataclass
class Group:
    settings: dict[str, Any]  # in which it differs from the other groups
    runs: list[Run]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={spelled(value)}" for key, value in self.settings.items()) or self.runs[0].folder.name

    @property
    def step(self) -> int:
        """The step that all of its runs have reached."""
        return min(run.step for run in self.runs)

    def score(self, name: str) -> Score | None:
        """Returns the score at the last step at which every run has logged it, or None if one has not.

        Runs that a time limit ends differ in their steps, and each then gives its last value.
        """
        if all(name in run.scores for run in self.runs):
            return Score.of([run.scores[name] for run in self.runs])
        if not all(name in run.series for run in self.runs):
            return None
        logs = [run.series[name] for run in self.runs]
        step = math.inf if self.runs[0].settings.get("trainer.max_time") else min(rows[-1, 0] for rows in logs)
        return Score.of([np.interp(step, rows[:, 0], rows[:, 2]) for rows in logs])

    def curve(self, name: str, by_time: bool) -> Curve | None:
        """Returns the mean and spread over the steps, or the seconds, that all of its runs cover."""
        logs = [run.series.get(name, np.empty((0, 3)))[:, [int(by_time), 2]] for run in self.runs]
        logs = [rows[np.isfinite(rows[:, 0])] for rows in logs]
        if not all(map(len, logs)):
            return None
        start, stop = max(rows[0, 0] for rows in logs), min(rows[-1, 0] for rows in logs)
        along = np.unique(np.concatenate([rows[:, 0] for rows in logs]).clip(min(start, stop), stop))
        along = along[:: -(len(along) // MAX_POINTS + 1)][::-1]
        values = np.stack([np.interp(along, *rows.T) for rows in logs])
        return Curve(along, values.mean(0), values.std(0, ddof=1) if len(logs) > 1 else np.zeros(len(along)))


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def grouped(runs: Sequence[Run]) -> tuple[list[Group], list[str]]:
    """Returns the groups in the order of their values, and the keys that differ too but only follow those shown."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "seed" and not key.startswith(_PLACES))
    # A value that is derived from the run's folder, such as a callback's, differs in every run.
    values = {
        key: [spelled(run.settings.get(key)).replace(str(run.settings.get("run_dir")), "") for run in runs]
        for key in keys
    }
    differing = [key for key in keys if len(set(values[key])) > 1]

    def groups_by(chosen: Sequence[str]) -> int:
        return len({tuple(values[key][number] for key in chosen) for number in range(len(runs))})

    given = [key for key in differing if not all(key in run.derived for run in runs if key in run.settings)]
    shown = list(given) if len(given) <= _MOST_KEYS else []
    for key in sorted(differing, key=lambda key: (not _names_a_method(key), key not in given, key == "init_from")):
        if groups_by([*shown, key]) > groups_by(shown):
            shown.append(key)
    members = defaultdict(list)
    for number, run in enumerate(runs):
        members[tuple(values[key][number] for key in shown)].append(run)
    groups = [Group({key: own[0].settings.get(key) for key in shown}, own) for own in members.values()]
    groups.sort(key=lambda group: [_order(value) for value in group.settings.values()])
    return groups, [key for key in differing if key not in shown]


def _names_a_method(key: str) -> bool:
    return key in ("recipe", "experiment") or key.endswith("._target_")


def _order(value: Any) -> tuple[int, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, spelled(value))


def score_names(runs: Sequence[Run]) -> list[str]:
    """Returns the names of all scores: those of `evaluate`, then validation's, training's and the speed."""
    names = [name for run in runs for name in run.scores]
    # A term that is always zero belongs to a technique that is off.
    names += [name for run in runs for name, rows in run.series.items() if rows[:, 2].any()]
    names = [name for name in dict.fromkeys(names) if name not in _BOOKKEEPING]
    ranks = {"eval": 0, "val": 1, "train": 3, "perf": 4}
    return sorted(names, key=lambda name: (ranks.get(name.partition("/")[0], 2), name == ELAPSED))
