"""Where configuration files are: the package's own folder, and one that a command may add."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from lightning_diffusion.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries `conf` inside the package; a checkout keeps it alongside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

USERS_PROVIDER = "--config-dir"
MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUES = 2**20, 32, 100_000

_added: list[Path] = []


class _AddedFolders(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in _added:
            search_path.append(USERS_PROVIDER, f"file://{folder}")


@contextmanager
def searching(folder: Path) -> Iterator[None]:
    """Adds `folder` to the search path for recipes and experiments, within the block."""
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    for path in folder.glob("*/*.yaml"):
        if path.name == "config.yaml":  # A run's, if the runs are kept here too.
            continue
        check_yaml_limits(path)
        if (CONF / path.relative_to(folder)).exists() and not folder.samefile(CONF):
            raise UserError(f"{path} has the name of a built-in file, which would be used instead. Rename it.")
    Plugins.instance().register(_AddedFolders)
    _added.append(folder.absolute())
    try:
        yield
    finally:
        _added.pop()


def check_yaml_limits(path: Path) -> None:
    """Refuses a file that would take Hydra minutes or overflow its stack. An alias counts as all that it stands for."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_YAML_BYTES >> 20} MB for a configuration file.")
    values, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    with suppress(yaml.YAMLError):  # Hydra explains the fault when the file is used.
        for event in yaml.parse(path.read_bytes()):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
                sizes[event.anchor] = MAX_YAML_VALUES  # An alias inside its own anchor would expand without end.
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = values - before
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(opened) > MAX_YAML_DEPTH or values > MAX_YAML_VALUES:
                raise UserError(
                    f"{path} is past the limits of {MAX_YAML_DEPTH} levels and {MAX_YAML_VALUES:,} values "
                    "for a configuration file."
                )


def choices(group: str) -> list[str]:
    return sorted({path.stem for folder in (CONF, *_added) for path in (folder / group).glob("*.yaml")})


def recipe_files() -> dict[str, dict[str, Any]]:
    """Returns each recipe's YAML file uncomposed, for what must be known before a command can be composed."""
    paths = (path for folder in (CONF, *_added) for path in sorted((folder / "recipe").glob("*.yaml")))
    return {path.stem: _read(path.read_bytes()) for path in paths}


@cache
def _read(text: bytes) -> dict[str, Any]:
    with suppress(yaml.YAMLError):  # Hydra explains the fault when the file is used.
        return content if isinstance(content := yaml.safe_load(text), dict) else {}
    return {}
