"""Call constructors with configured values, after checking those against the signature."""

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

import lightning_diffusion
from lightning_diffusion.errors import UserError, first_line, suggestion

T = TypeVar("T")

Fraction = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(gt=0, le=8192)]  # of an image, in pixels
TimeShift = Annotated[float, Field(ge=-10, le=10)]  # The `mu` that shifts a rectified flow's timesteps.


def checked(function: Callable[..., Any], values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns keyword arguments for `function`, converted to its annotated types. Errors name the configuration key.

    A dotted key fills the parameter named by its last part.
    """
    parameters = dict(inspect.signature(function).parameters)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and isinstance(function, type):
        for parent in function.__mro__[1:-1]:  # `**kwargs` may be passed on to them.
            parameters = {**inspect.signature(parent).parameters, **parameters}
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


def find_class(target: Any, base: type[T], key: str) -> type[T]:
    """Imports the class `target`. It must be a subclass of `base`, since untrusted checkpoints name classes too."""
    module, _, name = str(target).rpartition(".")
    try:
        if "__" in module:
            raise ImportError("not a public module")
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        hint = " Install it, or put its folder on PYTHONPATH." if isinstance(error, ModuleNotFoundError) else ""
        raise UserError(f"{key}._target_={target} cannot be imported: {first_line(error)}.{hint}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{key}._target_={target} is not a {base.__name__}.")
    return found


def public_name(cls: type) -> str:
    """Returns a class's `_target_`. That of one of our public classes does not depend on where its file is."""
    is_public = cls.__module__.startswith("lightning_diffusion.") and cls.__name__ in lightning_diffusion.__all__
    return f"{'lightning_diffusion' if is_public else cls.__module__}.{cls.__qualname__}"


def settings_of(section: Any, key: str) -> dict[str, Any]:
    """Returns a section's values without its `_target_`."""
    if not isinstance(section, Mapping):
        raise UserError(f"{key}={section} is not a setting by itself. Set the keys under it, as in {key}.<name>=...")
    if "_target_" not in section:
        raise UserError(f"{key} does not name its class. Add +{key}._target_=<module.Class>.")
    return {name: value for name, value in section.items() if name != "_target_"}


def build(section: Any, base: type[T], key: str, offered: Mapping[str, Any] | None = None, **extra: Any) -> T:
    """Returns an instance of the section's `_target_`, which must be a subclass of `base`.

    It gets all of `extra`, and those of the `offered` values that it has parameters for and the section lacks.
    """
    values = settings_of(section, key)
    cls = find_class(section["_target_"], base, key)
    taken = {name: value for name, value in (offered or {}).items() if name in inspect.signature(cls).parameters}
    arguments = {**taken, **checked(cls, values, f"{key}."), **extra}
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise UserError(f"{key} is incomplete: {error}.") from error
    try:
        built = cls(**arguments)
    except TypeError as error:  # A subclass passes on keys that it does not know.
        if not (unknown := [name for name in values if f"unexpected keyword argument '{name}'" in str(error)]):
            raise
        raise UserError(f"Unknown key {key}.{unknown[0]}.") from error
    stored = getattr(built, "hparams", {})  # Checkpoints must hold a nested section, not what was built from it.
    stored.update({name: value for name, value in values.items() if name in stored and _is_nested(value)})
    return built


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) and "_target_" in value


def _convert(annotation: Any, value: Any, key: str) -> Any:
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return value
    if _is_nested(value):
        # Only a subclass of the annotated class, since a checkpoint can name one too.
        for kind in get_args(annotation) if isinstance(annotation, UnionType) else [annotation]:
            if (
                isinstance(kind, type)
                and kind.__module__ not in ("builtins", "typing")
                and not issubclass(kind, Mapping)
            ):
                return build(value, kind, key)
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
