"""Finding the job file that a `train` or `plan` command names, in any of the ways in which it can."""

from collections.abc import Sequence
from pathlib import Path

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.config.job import Job
from lightning_diffusion.config.trust import require_trust, trust
from lightning_diffusion.errors import UserError

RUN_CONFIG = "config.yaml"


def is_job_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and ("=" not in word or Path(word).is_file())


def find_job(words: Sequence[str], config_path: Path | None, config_name: str | None) -> Job | None:
    """Returns the job named by a `*.yaml` argument, by `--config-name`, or by a `run_dir` without a recipe."""
    paths = [Path(word).expanduser() for word in words if is_job_file(word)]
    name = config_name or "train"
    named = (config_path or Path()) / (name if is_job_file(name) else f"{name}.yaml")
    if (config_path and named.is_file()) or name not in ("train", "plan"):
        paths.append(named)
    if len(paths) > 1:
        raise UserError(f"Give one job file, not both {paths[0]} and {paths[1]}.")
    if paths:
        return _read(paths[0])
    typed = dict(word.lstrip("+").partition("=")[::2] for word in words)
    if "run_dir" not in typed or typed.keys() & {"recipe", "experiment"}:
        return None
    if not (path := Path(typed["run_dir"]).expanduser() / RUN_CONFIG).is_file():
        return None
    job = _read(path)
    trust(filter(None, typed.get("trust", "").strip("[]").split(",")))
    require_trust(job.values, path)  # The folder may be someone else's, and the user has not named its classes.
    return job


def _read(path: Path) -> Job:
    job = Job.read(path)
    if job.is_recorded:
        configure_console()
        from lightning_diffusion.checkpoint.migrate import upgrade_job

        upgrade_job(job)
        if path.with_name(".run-id").exists():  # The run may have moved.
            job.values["run_dir"] = str(path.parent.absolute())
    return job
