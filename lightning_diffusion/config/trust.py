"""Which classes a stored configuration may name. Importing a module runs it, and the file may be anyone's."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lightning_diffusion.cache.notes import read_note, write_note
from lightning_diffusion.errors import UserError

# Ours, and those that our own configuration files name.
_KNOWN = ("lightning_diffusion.", "torch.optim.", "bitsandbytes.optim.", "lightning.pytorch.")

_named: set[str] = set()


def modules_named_in(section: Any) -> Iterator[str]:
    """Yields the module of each `_target_` at any depth, apart from the known ones."""
    if isinstance(section, Mapping):
        if "_target_" in section and not str(section["_target_"]).startswith(_KNOWN):
            yield str(section["_target_"]).rpartition(".")[0]
        section = list(section.values())
    if isinstance(section, list | tuple):
        for value in section:
            yield from modules_named_in(value)


def trust(modules: Iterable[str]) -> None:
    """Records that the user trusts these modules, for this command and later ones."""
    for module in modules:
        _named.add(module)
        write_note(f"trusted {module}", module)


def untrusted_modules(section: Any) -> list[str]:
    modules = dict.fromkeys(modules_named_in(section))
    return [name for name in modules if not (name in _named or name in sys.modules or read_note(f"trusted {name}"))]


def require_trust(section: Any, origin: object) -> None:
    if modules := untrusted_modules(section):
        raise UserError(
            f"{origin} needs the Python module {' and '.join(modules)}, which is not part of lightning_diffusion. "
            f'If you trust that code, add "trust=[{",".join(modules)}]", which is needed only once.'
        )
