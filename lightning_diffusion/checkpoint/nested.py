"""Mapping over the nested values of a checkpoint."""

from collections.abc import Callable
from copy import copy
from typing import Any


def map_leaves(function: Callable[[Any, str], Any], value: Any, name: str = "") -> Any:
    """Returns a copy of nested containers with each leaf replaced by `function(leaf, name)`.

    The name is the leaf's path, such as `optimizer_states/0/state/3/exp_avg`.
    """
    if isinstance(value, dict):
        result = copy(value)  # A state dictionary has attributes too.
        result.update({key: map_leaves(function, item, f"{name}{key}/") for key, item in value.items()})
        return result
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item, f"{name}{index}/") for index, item in enumerate(value))
    return function(value, name.removesuffix("/"))
