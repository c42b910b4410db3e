"""An experiment may get a new network. Commands and runs that were made for its former one still get that."""

import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from lightning_diffusion.config.search_path import CONF


def for_former_experiment(words: Sequence[str]) -> list[str]:
    """`words`, naming the former experiment if they set its keys, or resume or start from one of its runs."""
    given = dict(word.lstrip("+").partition("=")[::2] for word in words)
    name = given.get("experiment")
    path = next((path for path in CONF.glob("experiment/*.yaml") if path.stem == name), None)
    experiment = yaml.safe_load(path.read_bytes()) if path else {}
    if not (former := experiment.get("former")):
        return list(words)
    chosen = given.get("run_dir") or given.get("hydra.run.dir") or given.get("hydra.sweep.dir")
    folder = Path(chosen or experiment["run_dir"]).expanduser()
    stored = [folder / "config.yaml", *folder.glob("*/config.yaml")]  # A sweep has a folder for each job.
    if start := given.get("init_from"):
        stored += [
            place / "config.yaml" for place in (Path(start).expanduser(), Path(start).expanduser().parent.parent)
        ]
    reasons = [word for word in words if word.lstrip("+").startswith(tuple(former["keys"]))]
    reasons += [f"the run in {path.parent}" for path in stored if _is_former_run(path)]
    if not reasons:
        return list(words)
    print(f"Using experiment={former['experiment']}, the former {name}, for {reasons[0]}.", file=sys.stderr)
    others = [word for word in words if word.lstrip("+") != f"experiment={name}"]
    return [f"experiment={former['experiment']}", *others, *[f"run_dir={folder}"] * (not chosen)]


def _is_former_run(path: Path) -> bool:
    try:
        stored = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(stored, dict) and "recipe" in stored and not stored.get("former")
