"""A class's constructor is the schema of its keys: it has their defaults, and its docstring has their meanings."""

import inspect
import re
from functools import cache
from typing import Any

from lightning_diffusion.config.sections import as_plain


def takes_any_key(cls: type) -> bool:
    return any(one.kind is one.VAR_KEYWORD for one in inspect.signature(cls).parameters.values())


@cache
def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """Returns a constructor's named parameters, with those of the parents that its `**kwargs` may go to."""
    parameters: dict[str, inspect.Parameter] = {}
    for kind in cls.__mro__[:-1]:
        own = inspect.signature(kind).parameters.values()
        named = {one.name: one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        parameters = {**named, **parameters}
        if not takes_any_key(kind):
            break
    return parameters


@cache
def descriptions_of(cls: type) -> dict[str, str]:
    """Returns what the `Args:` sections of the class and its parents say of the constructor's parameters."""
    parameters, found = parameters_of(cls), {}
    for kind in reversed(cls.__mro__):
        section = inspect.cleandoc(vars(kind).get("__doc__") or "").partition("Args:\n")[2].partition("\n\n")[0]
        for name, text in re.findall(r"(?m)^ {4}(\w+): (.*(?:\n {5,}.*)*)", section):
            if name in parameters and str(kind.__module__).partition(".")[0] not in ("torch", "lightning"):
                found[name] = " ".join(text.split())
    return found


def defaults_of(cls: type) -> dict[str, Any]:
    """Returns the defaults of the described parameters. The others are for what the data or the base decides."""
    parameters = parameters_of(cls)
    described = (parameters[name] for name in descriptions_of(cls))
    return {one.name: None if one.default is one.empty else as_plain(one.default) for one in described}
