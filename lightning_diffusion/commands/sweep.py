"""`train -m`: Hydra's sweepers and launchers, with a folder and fresh processes for each job."""

import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.commands.execute import execute
from lightning_diffusion.commands.sweep_folders import job_folder
from lightning_diffusion.config.arguments import as_text, as_typed
from lightning_diffusion.config.compose import compose, explain, from_hydra
from lightning_diffusion.config.search_path import CONF
from lightning_diffusion.distributed.placement import is_first_process
from lightning_diffusion.distributed.slurm import gpus_to_request
from lightning_diffusion.errors import UserError, first_line, require_extra
from lightning_diffusion.files.atomic import write_text
from lightning_diffusion.reports.tables import as_text_table

_QUIET_HYDRA = (
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
    "hydra.output_subdir=null",
    "hydra.sweep.subdir=.",
)
_PLUGINS = {
    "hydra/launcher=slurm": ("hydra_submitit_launcher", "slurm"),
    "hydra/sweeper=optuna": ("hydra_optuna_sweeper", "optuna"),
}


def _number(value: Any, key: str) -> int:
    if isinstance(value, int) or (key, value) == ("num_nodes", "auto"):
        return 1 if value == "auto" else value
    raise UserError(f"SLURM must be told a number, so trainer.{key}={value} will not do")


OmegaConf.register_new_resolver("slurm_count", _number, replace=True)
OmegaConf.register_new_resolver("slurm_gpus", gpus_to_request, replace=True)


def sweep(overrides: Sequence[str]) -> None:
    for choice, (plugin, extra) in _PLUGINS.items():
        if choice in overrides:
            require_extra(choice, extra, f"hydra_plugins.{plugin}")
    if "hydra/launcher=slurm" in overrides and not shutil.which("sbatch"):
        raise UserError("hydra/launcher=slurm needs the sbatch command. Run it on a cluster's login node.")
    fixed, folder = _plan(overrides)
    # Jobs may run on other machines, so they leave their outcomes as files.
    outcomes = folder / ".sweep" / uuid.uuid4().hex
    quiet = [word for word in _QUIET_HYDRA if word.partition("=")[0] not in fixed]

    def job(config: DictConfig) -> float:
        return _run_job(config, fixed, folder, outcomes)

    arguments, sys.argv = sys.argv, [sys.argv[0], "-m", *overrides, *quiet, f"hydra.sweep.dir={as_text(str(folder))}"]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us.
    try:
        hydra.main(str(CONF), "train", version_base="1.3")(job)()
    except Exception as error:
        raise UserError(f"The sweep stopped: {first_line(error.__cause__ or error)}") from error
    finally:
        sys.argv = arguments
        jobs = _summarize(outcomes, folder)
    if failed := [entry for entry in jobs if entry["status"] != "done"]:
        raise UserError(f"{len(failed)} of {len(jobs)} jobs did not finish. The same command resumes the sweep.")


def _plan(overrides: Sequence[str]) -> tuple[set[str], Path]:
    """Returns the keys that all jobs share, and the sweep's folder. Composes one job, to show mistakes early."""
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except HydraException as error:
        raise explain(error, "train", []) from error
    swept = {override.key_or_group for override in parsed if override.is_sweep_override()}
    fixed = {override.key_or_group for override in parsed} - swept
    first_job = []
    for override in parsed:
        if not override.is_sweep_override():
            first_job.append(str(override.input_line))
        elif override.is_interval_sweep():
            first_job.append(f"{override.get_key_element()}=1")
        else:
            first_job.append(f"{override.get_key_element()}={next(override.sweep_string_iterator())}")
    if "run_dir" in swept:
        raise UserError("run_dir cannot be swept or contain a comma: it is the folder that holds every job's own.")
    config = compose("train", first_job, sweep=True)
    configure_console()
    from lightning_diffusion.commands.resolve import check_keys

    check_keys(config)
    is_given = config.origin.gives("run_dir") or "hydra.sweep.dir" in fixed
    if is_given and (varying := swept.intersection(config.origin.mentions.get("run_dir", []))):
        raise UserError(f"run_dir holds every job's folder, so it cannot refer to {min(varying)}, which is swept.")
    mixed = swept & {"recipe", "experiment"} and not is_given
    return fixed, Path("runs/sweep" if mixed else config.run_dir).absolute()


def _run_job(config: DictConfig, fixed: Collection[str], folder: Path, outcomes: Path) -> float:
    """Runs a job and returns its monitored metric, or the worst value if it failed.

    An exception or NaN would end the sweep.
    """
    current = HydraConfig.get()
    words = [word.lstrip("+") for word in current.overrides.task]
    settings = [as_typed(word) for word in words if word.lstrip("~").partition("=")[0] not in fixed]
    run_dir = job_folder(folder, settings, list(map(as_typed, words))) if settings else folder
    if "hydra.sweep.subdir" in fixed:
        run_dir = folder / str(current.sweep.subdir)
    config.run_dir = as_text(str(run_dir))
    outcome = {
        "job": int(current.job.num),
        "settings": " ".join(settings),
        "run_dir": str(run_dir),
        "status": "stopped",
    }

    def record() -> None:
        if is_first_process():
            write_text(outcomes / f"{current.job.num}.json", json.dumps(outcome))

    record()
    if is_first_process():
        print(f"\nJob {current.job.num}: {outcome['settings'] or run_dir}", file=sys.stderr)
    try:
        composed = from_hydra("train", config, list(current.overrides.task), current.runtime.choices.get("experiment"))
        alone = (as_typed(word) for word in words if not word.startswith("run_dir="))
        composed.words = [*alone, f"run_dir={run_dir}"]
        # submitit has already given the job processes of its own.
        result = execute("train", composed, fresh_process="SUBMITIT_FOLDER" not in os.environ)
        outcome.update(result, status="done")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        outcome.update(status="failed", error=first_line(error))
        result = {"value": None}
    record()
    worst = -math.inf if "maximize" in str(current.sweeper.get("direction")) else math.inf
    return worst if result["value"] is None else result["value"]


def _summarize(outcomes: Path, folder: Path) -> list[dict[str, Any]]:
    """Prints the table of final metrics, writes it to `sweep.json`, and returns the jobs' outcomes."""
    jobs = sorted((json.loads(path.read_text()) for path in outcomes.glob("*.json")), key=lambda entry: entry["job"])
    if not jobs:
        return []
    monitored = [entry["monitor"] for entry in jobs if "monitor" in entry]
    names = dict.fromkeys([*monitored, "step", "train/loss", "val/loss"])
    names = {name: None for name in names if any(name in entry.get("metrics", {}) for entry in jobs)}
    rows = [["job", "settings", *names, "status"]]
    for entry in jobs:
        values = (entry.get("metrics", {}).get(name) for name in names)
        cells = [
            "" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value) for value in values
        ]
        status = f"failed: {entry['error']}" if "error" in entry else entry["status"]
        rows.append([str(entry["job"]), entry["settings"], *cells, status])
    print("", as_text_table(rows), sep="\n", end="")
    write_text(folder / "sweep.json", json.dumps(jobs, indent=2) + "\n")
    shutil.rmtree(outcomes, ignore_errors=True)
    return jobs
