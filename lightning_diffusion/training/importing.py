"""What a module needs in order to start from another program's weights."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from lightning_diffusion.config.arguments import as_argument
from lightning_diffusion.errors import UserError
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import load_weights, stored_state


@dataclass
class ImportedModel:
    """Another project's checkpoint, converted to a module. `moments` holds AdamW's state by parameter name."""

    module: DiffusionModule
    ema: dict[str, Tensor] | None
    step: int
    moments: dict[str, dict[str, Tensor]]
    read_keys: Sequence[str] = ()  # the settings that the file decided, and that later commands need not repeat
    data: dict[str, Any] = field(default_factory=dict)  # what the file says of the data that it was trained on


@dataclass
class ForeignWeights:
    """Another program's file to start a run from, and the `model.*` settings that it decides."""

    path: Path
    settings: Mapping[str, Any]
    weights: Mapping[str, Tensor]
    preferred: Mapping[str, Any] = field(default_factory=dict)  # how it was trained, which a user may overrule

    def untyped(self, typed: Collection[str]) -> dict[str, Any]:
        """Returns the settings that the file decides, and those that it prefers unless the user has `typed` them."""
        return {**{key: value for key, value in self.preferred.items() if key not in typed}, **self.settings}

    def completed(self, settings: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
        """Returns `settings` updated with the file's. Refuses a `typed` one that contradicts what the file decides."""
        for key in self.settings.keys() & typed:
            if settings[key] not in (None, self.settings[key]):
                found = as_argument(f"model.{key}", self.settings[key])
                raise UserError(f"{self.path} has {found}, and the command has {settings[key]}. Leave model.{key} out.")
        return {**settings, **self.untyped(typed)}

    def load_into(self, module: DiffusionModule) -> None:
        load_weights(module, {**stored_state(module), **self.weights}, self.path)


@runtime_checkable
class ImportsOriginals(Protocol):
    """A module class that the `import` verb can use."""

    def import_original(self, source: Path, settings: Mapping[str, Any]) -> ImportedModel: ...


@runtime_checkable
class ReadsForeignWeights(Protocol):
    """A module class whose `init_from` may be another program's file."""

    def read_foreign(self, path: Path, settings: Mapping[str, Any]) -> ForeignWeights | None:
        """Reads another program's weights from `path`, or returns None if it is no such file."""
