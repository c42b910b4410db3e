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

_added: list[Path] = []
_preferred: list[Path] = []


class _AddedFolders(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in _added:
            search_path.append("--config-dir", f"file://{folder}")
        for folder in _preferred:
            search_path.prepend("former", f"file://{folder}")


@contextmanager
def searching(folder: Path) -> Iterator[None]:
    """Within the block, recipes and experiments may also come from `folder`."""
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder.")
    for path in folder.glob("*/*.yaml"):
        if (CONF / path.relative_to(folder)).exists() and not folder.samefile(CONF):
            raise UserError(f"{path} has the name of a built-in file, which would be used instead. Rename it.")
    Plugins.instance().register(_AddedFolders)
    _added.append(folder.absolute())
    try:
        yield
    finally:
        _added.pop()


@contextmanager
def formerly() -> Iterator[None]:
    """Within the block, the files in conf/former take the place of those with the same names."""
    Plugins.instance().register(_AddedFolders)
    _preferred.append(CONF / "former")
    try:
        yield
    finally:
        _preferred.pop()


def choices(group: str) -> list[str]:
    return sorted({path.stem for folder in (CONF, *_added) for path in (folder / group).glob("*.yaml")})


def recipe_files() -> dict[str, dict[str, Any]]:
    """Each recipe's YAML file as it is written, for what must be known before a command can be composed."""
    paths = (path for folder in (CONF, *_added) for path in sorted((folder / "recipe").glob("*.yaml")))
    return {path.stem: _read(path.read_bytes()) for path in paths}


@cache
def _read(text: bytes) -> dict[str, Any]:
    with suppress(yaml.YAMLError):  # Hydra explains the fault when the file is used.
        return content if isinstance(content := yaml.safe_load(text), dict) else {}
    return {}
