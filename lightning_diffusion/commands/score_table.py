"""`evaluate -m`: a score for each combination of settings, gathered in one table and one plot."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from lightning_diffusion.commands.checkpoint_names import checkpoints_named
from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.commands.execute import execute
from lightning_diffusion.config.compose import Composed, compose, explain, flatten
from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.errors import UserError, require_extra
from lightning_diffusion.files.atomic import atomic_file, write_text
from lightning_diffusion.reports.evaluations import SWEEP_SCORES, scores_in
from lightning_diffusion.reports.figures import draw_panels, lines_along
from lightning_diffusion.reports.groups import Score
from lightning_diffusion.reports.tables import Table

Row = dict[str, Any]


def score_table(overrides: Sequence[str]) -> None:
    require_extra("The plot of evaluate -m", "plots", "matplotlib")
    jobs, swept = _jobs(overrides)
    if refused := {"out", "save_statistics"} & set(swept):
        raise UserError(f"{min(refused)} cannot be swept or contain a comma: a sweep writes it once.")
    configs = [compose("evaluate", job) for job in jobs]
    out = Path(configs[0].out or SWEEP_SCORES)
    _check_replaceable(out)
    rows: list[Row] = []
    with _fixed_checkpoints(configs) as fixed:
        for number, config in enumerate(configs, 1):
            values = {**flatten(config), **config}
            settings = {key: values[key] for key in swept}
            if is_first_process():
                print(f"Job {number} of {len(jobs)}: {_spelled(settings)}", file=sys.stderr)
            job = Composed(
                {**config, "checkpoint": fixed.get(config.checkpoint), "out": None}, config.origin, quiet=True
            )
            named = {"checkpoint": config.checkpoint} if config.checkpoint else {}
            if result := execute("evaluate", job):
                rows.append({"settings": settings, **result, **named})
                # After every job, so that a failure costs no finished one.
                write_text(out, json.dumps(rows, indent=2) + "\n")
                write_text(out.with_suffix(".md"), _table(rows))
                _plot(rows, out.with_suffix(".png"))
    if rows:
        print(_table(rows), end="")
        print(f"Wrote {out}, with the table as .md and the plot as .png.", file=sys.stderr)
        if "checkpoint" in swept:
            print("`lightning-diffusion compare` takes it beside the runs, and averages over seeds.", file=sys.stderr)


@contextmanager
def _fixed_checkpoints(configs: Sequence[Composed]) -> Iterator[dict[str, str]]:
    """Yields a pinned path for each `checkpoint`, so that all rows score the same weights of a running job."""
    configure_console()
    from lightning_diffusion.checkpoint.folder import find_checkpoint, pinned

    names = list(dict.fromkeys(config.checkpoint for config in configs if config.checkpoint))
    with pinned([find_checkpoint(checkpoints_named(name)[0], "checkpoint") for name in names]) as paths:
        yield dict(zip(names, map(str, paths), strict=True))


def _jobs(overrides: Sequence[str]) -> tuple[list[tuple[str, ...]], list[str]]:
    """Returns each job's overrides, and the keys that differ between jobs."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except HydraException as error:
        raise explain(error, "evaluate", []) from error
    choices, swept = [], []
    for override in parsed:
        if override.is_interval_sweep():
            raise UserError(f"Give {override.key_or_group} a list of values, as in 1,1.5,2 or range(1,3,0.5).")
        # In `seeds`, a comma already means "and".
        if override.is_sweep_override() and override.key_or_group != "seeds":
            swept.append(override.key_or_group)
            choices.append([f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()])
        elif override.is_sweep_override():
            choices.append([f"++seeds='{','.join(override.sweep_string_iterator())}'"])
        else:
            choices.append([str(override.input_line)])
    if not swept:
        raise UserError("-m needs a key with several values, as in guidance=1,1.5,2.")
    return list(product(*choices)), swept


def _check_replaceable(out: Path) -> None:
    if out.suffix.lower() != ".json":
        raise UserError(f"out={out} must end in .json. The table and the plot are written beside it.")
    try:
        earlier = "settings" in json.loads(out.read_bytes())[0]
    except (OSError, ValueError, LookupError, TypeError):
        earlier = False
    if earlier and is_first_process():
        print(f"Replacing the earlier sweep in {out}.", file=sys.stderr)
    if not earlier:
        for path in (out, out.with_suffix(".md"), out.with_suffix(".png")):
            if path.exists():
                raise UserError(f"{path} exists and is not from an earlier sweep. Choose another out=.")


def _spelled(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in scores_in(row)))


def _table(rows: Sequence[Row]) -> str:
    names = _names(rows)
    scores = ([Score(row[name], None) if row.get(name) is not None else None for name in names] for row in rows)
    settings = (list(row["settings"].values()) for row in rows)
    return Table(list(rows[0]["settings"]), names, list(zip(settings, scores, strict=True))).markdown()


def _plot(rows: Sequence[Row], path: Path) -> None:
    """Plots each score against the first swept key, with a line for each combination of the others."""
    key = min(rows[0]["settings"], key="checkpoint".__eq__)
    panels = {
        name: lines_along(key, [(row["settings"], Score(row[name], None)) for row in rows if row.get(name) is not None])
        for name in _names(rows)
    }
    with atomic_file(path) as file:
        file.write(draw_panels(panels, key)["png"])
