"""The results of `evaluate -m`, as scores of the runs that they are of."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import read_json
from lightning_diffusion.reports.groups import spelled
from lightning_diffusion.reports.runs import Run

SWEEP_SCORES = "scores.json"  # in a sweep's folder

_DETAILS = ("count", "reference_count", "resolution", "step", "ema_length")  # numbers that are not scores


def scores_in(result: Mapping[str, Any]) -> dict[str, float]:
    numbers = ((name, value) for name, value in result.items() if isinstance(value, float))
    return {name: value for name, value in numbers if name not in _DETAILS and not name.endswith("_std")}


def add_evaluations(runs: Sequence[Run], path: Path) -> list[str]:
    """Gives each run its scores in the file, as `eval/<name>`. Returns notes on what they were measured on."""
    results = read_json(path)
    results = results if isinstance(results, list) else [results]
    if not all(isinstance(result, dict) and isinstance(result.get("checkpoint"), str) for result in results):
        raise UserError(f"{path} is not a result of `evaluate checkpoint=...`.")
    by_place, stale, departures = {run.folder.resolve(): run for run in runs}, set(), set()
    for result in results:
        # The sweep may have moved since, with this file in it.
        named = Path(result["checkpoint"])
        places = (place.resolve() for one in (path.parent / named.name, named) for place in (one, *one.parents[:2]))
        run = next((by_place[place] for place in places if place in by_place), None)
        if run is None:
            continue
        settings = {key: value for key, value in result.get("settings", {}).items() if key != "checkpoint"}
        ending = "".join(f" {key}={spelled(value)}" for key, value in settings.items())
        cost = {"nfe": result["nfe"]} if "nfe" in result else {}
        for name, value in (scores_in(result) | cost).items():
            run.scores[f"eval/{name}{ending}"], run.swept[f"eval/{name}{ending}"] = value, settings
        if result.get("step", run.step) < run.step:
            stale.add(run.folder)
        departures.update(result.get("protocol", {}).get("departures", ()))
    notes = [f"{len(stale)} runs have trained on since the checkpoints that {path.name} scores."] if stale else []
    if departures:
        notes.append(f"The scores of {path.name} follow no published protocol: {'; '.join(sorted(departures))}.")
    return notes
