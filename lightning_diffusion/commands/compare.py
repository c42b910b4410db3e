"""`compare`: turns runs into a table, curves and a page."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from lightning_diffusion.config.compose import Composed
from lightning_diffusion.config.verbs import CompareConfig
from lightning_diffusion.errors import UserError, listing, require_extra, suggestion
from lightning_diffusion.files.atomic import atomic_file
from lightning_diffusion.reports.evaluations import SWEEP_SCORES, add_evaluations
from lightning_diffusion.reports.figures import Line, draw_panels, lines_along
from lightning_diffusion.reports.groups import Group, grouped, score_names
from lightning_diffusion.reports.page import SIGNATURE, render_page
from lightning_diffusion.reports.runs import ELAPSED, find_runs, read_run
from lightning_diffusion.reports.tables import Table

_PAGE, _FORMATS = "index.html", ("png", "pdf")
_AXES = {"step": "optimizer steps", "time": "minutes of training"}
_TITLES = {"scores": "Final scores", "curves_by_step": "Against steps", "curves_by_time": "Against time"}
_FIGURES = tuple(f"{name}.{kind}" for name in _TITLES for kind in _FORMATS)
_FILES = ("table.md", "table.csv", "table.tex", *_FIGURES, _PAGE)


def run(composed: Composed) -> None:
    request = CompareConfig.parse(composed)
    require_extra("The curves of compare", "plots", "matplotlib")
    _check_replaceable(request.out)
    names = [request.runs] if isinstance(request.runs, str) else request.runs
    runs = list(map(read_run, find_runs(names)))
    if not runs:
        raise UserError(f"There is no run in {listing(names)}. A run's folder has a config.yaml and a metrics.jsonl.")
    notes = []
    if waiting := [run.folder.name for run in runs if not run.series]:
        notes.append(f"These runs have logged nothing yet, and are left out: {listing(waiting, 5)}.")
    if not (runs := [run for run in runs if run.series]):
        raise UserError(notes[0])
    beside = (path for run in runs if (path := run.folder.parent / SWEEP_SCORES).is_file())
    for path in dict.fromkeys([*beside, *(Path(name) for name in names if name.endswith(".json"))]):
        notes += add_evaluations(runs, path)

    (groups, others), logged = grouped(runs), score_names(runs)
    chosen = _chosen(request.scores or (), logged)
    if others:
        notes.append(f"These keys differ too, along with those of the table: {listing(others, 12)}.")
    if len({group.step for group in groups}) > 1:
        notes.append("The rows have trained for different numbers of steps.")
    table = _table(groups, chosen or logged)
    files = {
        "table.md": table.markdown().encode(),
        "table.csv": table.csv().encode(),
        "table.tex": table.latex().encode(),
    }
    files |= _curves(groups, chosen or [name for name in logged if not name.startswith("perf/")])
    results = [name for name in logged if name.startswith(("eval/", "val/")) and not name.startswith("eval/nfe")]
    files |= _final_scores(groups, chosen or results)
    figures = {title: files[f"{name}.png"] for name, title in _TITLES.items() if f"{name}.png" in files}
    # The page comes first, since it marks the folder as a report.
    files = {_PAGE: render_page(table, figures, groups, notes).encode(errors="replace"), **files}
    for name, content in files.items():
        with atomic_file(request.out / name, durable=False) as file:
            file.write(content)
    for name in set(_FIGURES) - files.keys():
        (request.out / name).unlink(missing_ok=True)
    print(table.markdown(), end="")
    print(*notes, f"Compared {len(runs):,} runs. Open {request.out / _PAGE}.", sep="\n", file=sys.stderr)


def _check_replaceable(out: Path) -> None:
    if out.is_file():
        raise UserError(f"out={out} is a file. Give a folder.")
    if not ((out / _PAGE).is_file() and SIGNATURE in (out / _PAGE).read_bytes()[:200]):
        for path in filter(Path.exists, (out / name for name in _FILES)):
            raise UserError(f"{path} exists and is not from an earlier report. Choose another out=.")


def _chosen(wanted: Sequence[str], logged: Sequence[str]) -> list[str]:
    """Returns the scores of these names, each with every value of the keys that `evaluate` has swept."""
    chosen = []
    for name in wanted:
        if not (found := [one for one in logged if one == name or one.startswith(f"{name} ")]):
            raise UserError(f"No run has the score {name}. {suggestion(name, {one.split()[0] for one in logged})}")
        chosen += found
    return chosen


def _table(groups: Sequence[Group], names: Sequence[str]) -> Table:
    rows = [([*one.settings.values(), len(one.runs), one.step], list(map(one.score, names))) for one in groups]
    return Table([*groups[0].settings, "runs", "step"], names, rows)


def _curves(groups: Sequence[Group], names: Sequence[str]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for axis, title in _AXES.items():
        unit, panels = 60 if axis == "time" else 1, {}
        for name in (name for name in names if name != ELAPSED):
            curves = ((group.label, group.curve(name, axis == "time")) for group in groups)
            if lines := {label: Line(one.along / unit, one.mean, one.deviation) for label, one in curves if one}:
                panels[name] = lines
        if panels:
            files |= {f"curves_by_{axis}.{kind}": data for kind, data in draw_panels(panels, title, _FORMATS).items()}
    return files


def _final_scores(groups: Sequence[Group], names: Sequence[str]) -> dict[str, bytes]:
    """Plots the table's scores against a key that `evaluate` has swept, or else against one of the runs' keys."""
    swept = {name: settings for group in groups for run in group.runs for name, settings in run.swept.items()}
    keys = [key for name in names for key in swept.get(name, ())]
    keys += sorted(groups[0].settings, key=lambda key: type(groups[0].settings[key]) not in (int, float))
    points = defaultdict(list)
    for name, group in product(names, groups):
        settings = {**group.settings, **swept.get(name, {})}
        if keys and keys[0] in settings and (score := group.score(name)):
            points[name.split()[0]].append((settings, score))
    if not points:
        return {}
    panels = {name: lines_along(keys[0], own) for name, own in points.items()}
    return {f"scores.{kind}": data for kind, data in draw_panels(panels, keys[0], _FORMATS).items()}
