"""The building blocks of a checked configuration, which cannot be changed once it is made."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import core_schema

from lightning_diffusion.errors import UserError, suggestion


class Section(Mapping[str, Any]):
    """Settings whose keys some class defines, such as a module's arguments. They are read as attributes."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    @property
    def class_path(self) -> str | None:
        """The dotted name of the class that takes these settings."""
        return self._values.get("_target_")

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not null. Null means whatever is stored or usual."""
        return {key: value for key, value in self._values.items() if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema())


class Settings(BaseModel):
    """Keys with types, defaults and descriptions. The string after a field is what `--help` says of it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validates `values` and returns the settings. A mistake is reported under its key, after `prefix`."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            raise _explain(error, cls, values, prefix) from error

    def plain(self) -> dict[str, Any]:
        """Returns a copy of the keys that were set, as dictionaries, lists, strings and numbers."""
        return {key: as_plain(value) for key, value in self if key in self.model_fields_set}


def as_plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.plain()
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else deepcopy(value)


def _explain(error: ValidationError, kind: Any, value: Any, prefix: str) -> UserError:
    problem, names = error.errors()[0], []
    for name in problem["loc"]:  # It ends in the name of a type if the key may have several.
        if not isinstance(value, Mapping) or name not in value:
            break
        value, fields = value[name], getattr(kind, "model_fields", {})
        names.append(str(name))
        if problem["type"] == "extra_forbidden" and name not in fields:
            return UserError(f"Unknown key {prefix}{'.'.join(names)}. {suggestion(str(name), fields)}")
        kind = fields[name].annotation if name in fields else None
    reason = problem["msg"].replace("Input should", "it should")
    return UserError(f"{prefix}{'.'.join(names)}={'null' if value is None else value} is not valid: {reason}.")
