"""Call constructors with configured values, after checking those against the signature."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

from lightning_diffusion.errors import UserError, first_line, suggestion

T = TypeVar("T")

Fraction = Annotated[float, Field(ge=0, le=1)]
TimeShift = Annotated[float, Field(ge=-10, le=10)]  # The `mu` of a flow.


def checked(function: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Keyword arguments for `function`, converted to its annotated types. Errors name the configuration key.

    A dotted key fills the parameter named by its last part.
    """
    parameters = dict(_signature(function).parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {}
    for key, value in values.items():
        name = key.rpartition(".")[2]
        if name in parameters:
            arguments[name] = _convert(parameters[name].annotation, value, f"{prefix}{key}")
        elif takes_any:
            arguments[name] = value
        else:
            raise UserError(f"Unknown key {prefix}{key}. {suggestion(name, parameters)}")
    return arguments


def take(cls: type[T], config: dict[str, Any]) -> T:
    """An instance of `cls` from the keys that it has parameters for, which are removed from `config`."""
    names = [name for name in _signature(cls).parameters if name in config]
    return cls(**checked(cls, {name: config.pop(name) for name in names}))


def find_class(target: Any, base: type[T], key: str) -> type[T]:
    """The class with the dotted name `target`. Nothing else is accepted, since checkpoints name classes too."""
    module, _, name = str(target).rpartition(".")
    try:
        if "__" in module:
            raise ImportError("not a public module")
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        hint = " Install it, or put its folder on PYTHONPATH." * isinstance(error, ModuleNotFoundError)
        raise UserError(f"{key}._target_={target} cannot be imported: {first_line(error)}.{hint}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}._target_={target} is not a {base.__name__}.")
    return found


def settings_of(section: Any, key: str) -> dict[str, Any]:
    """A section's values without its `_target_`."""
    if not isinstance(section, Mapping):
        raise UserError(f"{key}={section} is not a setting by itself. Set the keys under it, as in {key}.<name>=...")
    if "_target_" not in section:
        raise UserError(f"{key} does not name its class. Add +{key}._target_=<module.Class>.")
    return {name: value for name, value in section.items() if name != "_target_"}


def build(section: Any, base: type[T], key: str, **extra: Any) -> T:
    """An instance of the section's `_target_`, which must be a subclass of `base`."""
    values = settings_of(section, key)
    cls = find_class(section["_target_"], base, key)
    arguments = {**checked(cls, values, f"{key}."), **extra}
    try:
        _signature(cls).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{key} is incomplete: {error}.") from error
    return cls(**arguments)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A `__new__` that picks a subclass would hide the keys, which `__init__` lists."""
    if isinstance(function, type) and inspect.isfunction(function.__new__):
        initialise = inspect.getattr_static(function, "__init__")
        if inspect.isfunction(initialise):
            return inspect.signature(partial(initialise, None))
    return inspect.signature(function)


def _convert(annotation: Any, value: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(
            annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        )
        return adapter.validate_python(value)
    except PydanticUserError:  # Another library's annotation that pydantic cannot express.
        return value
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should", "it should")
        raise UserError(f"{key}={'null' if value is None else value} is not valid: {reason}.") from error
