"""An experiment may get a new network. Commands and runs that were made for its former one still get that."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml

from lightning_diffusion.config.compose import Config, compose, flatten
from lightning_diffusion.config.search_path import choices, formerly
from lightning_diffusion.errors import UserError


def edition_for(words: Sequence[str], sweeping: bool) -> AbstractContextManager[None]:
    """Within the block, experiments have the form that these words of `train` need."""
    given = dict(word.lstrip("+").partition("=")[::2] for word in words)
    names = [name for name in given.get("experiment", "").split(",") if name in choices("experiment")]
    for name in names:
        with suppress(UserError):  # It may need the other words, and the command explains any fault.
            config = compose("train", [f"experiment={name}"], allow_missing=True)
            if config["former"] and (reason := next(_reasons(config, given, sweeping), None)):
                print(f"Using the former {config['former']['name']}, for {reason}.", file=sys.stderr)
                return formerly()
    return nullcontext()


def _reasons(config: Config, given: Mapping[str, str], sweeping: bool) -> Iterator[str]:
    former = config["former"]
    # A user's experiment may build on this one, and set the same keys that words can.
    built_in = flatten(compose("train", [f"experiment={former['name']}"], allow_missing=True))
    changed = {**{key: value for key, value in flatten(config).items() if built_in.get(key) != value}, **given}
    if any(key.startswith("model.network") for key in changed):
        return
    for key, value in changed.items():
        uneven = str(value).isdecimal() and int(value) % former["multiples"].get(key, 1)
        if uneven or f"{key}={value}".startswith(tuple(former["keys"])):
            yield f"{key}={value}"
    chosen = given.get("run_dir") or given.get("hydra.sweep.dir" if sweeping else "hydra.run.dir")
    folder = Path(chosen or ("runs/sweep" if "," in given["experiment"] else config["run_dir"])).expanduser()
    for path in [folder / "config.yaml", *(folder.glob("*/config.yaml") if sweeping else ())]:
        with suppress(OSError, yaml.YAMLError):
            stored = yaml.safe_load(path.read_bytes())
            # A newer sweep's jobs may be of other experiments.
            if _lacks_network(stored, config) and (path.parent == folder or "former" not in stored):
                yield f"the run in {path.parent}"
    if (start := changed.get("init_from")) and Path(start).expanduser().exists():
        from lightning_diffusion.commands.console import configure_console

        configure_console()
        from lightning_diffusion.training.stored_models import read_stored

        if _lacks_network(read_stored(Path(start).expanduser(), "init_from").config, config):
            yield f"init_from={start}"


def _lacks_network(stored: Any, config: Config) -> bool:
    return isinstance(stored, dict) and stored.get("recipe") == config["recipe"] and not stored["model"].get("network")
