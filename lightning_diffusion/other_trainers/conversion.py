"""The bookkeeping of a conversion, which accounts for every setting of its source."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_diffusion.errors import UserError

Kind = Callable[[Any], Any]  # converts a value, or raises ValueError or TypeError

SD, FLOW = "sd_finetune", "flow_finetune"
WHOLE_LOKR_RANK = 10_000  # from which no layer's second factor is split


def number(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def whole(value: Any) -> int:
    if not number(value).is_integer():
        raise ValueError(value)
    return value if isinstance(value, int) else int(number(value))


def flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError(value)
    return str(value).lower() in ("true", "1")


def text(value: Any) -> str:
    if isinstance(value, list | dict):
        raise TypeError(value)
    return str(value)


def name(value: Any) -> str:
    return text(value).strip().lower()


def anything(value: Any) -> Any:
    return value


@dataclass
class Conversion:
    """Moves settings from `source`, where their keys are dotted, to `job`. What stays behind is reported."""

    path: Path
    source: dict[str, Any]
    job: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)  # by the source's key, on what was lost or changed
    needless: list[str] = field(default_factory=list)  # keys for what this program does by itself
    dataset_file: str | None = None  # TOML that the job needs beside it

    def take(self, key: str, kind: Kind = text, default: Any = None) -> Any:
        """Removes a setting from the source, and returns its value, or `default` if it is absent or empty."""
        value = self.source.pop(key, None)
        if value is None or value in ("", "None", []):
            return default
        try:
            return kind(value)
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(f"{self.path}: {key} = {str(value)[:60]!r} is not valid.") from error

    def put(self, key: str, value: Any) -> None:
        if value is not None:
            self.job[key] = value

    def carry(self, keys: Mapping[str, tuple[str, Kind]]) -> None:
        """Carries over each of the source's `keys` that is on, to our key and by its kind. 0 and false are off."""
        for theirs, (ours, kind) in keys.items():
            self.put(ours, self.take(theirs, kind) or None)

    def ignore(self, keys: Iterable[str]) -> None:
        """Sets aside settings of hardware, caches and logs. A key that ends in `*` stands for all that begin so."""
        for key in keys:
            found = [one for one in self.source if one == key or (key.endswith("*") and one.startswith(key[:-1]))]
            self.needless += [one for one in found if self.source.pop(one)]

    def drop_idle(self, values: Mapping[str, Any]) -> None:
        """Removes the settings that have these values, at which they change nothing."""
        for key, idle in values.items():
            if key in self.source and (self.source[key] == idle or str(self.source[key]).lower() == str(idle)):
                del self.source[key]

    @property
    def not_carried(self) -> dict[str, str]:
        """The source's keys that the job lacks or has changed, each with a remark if there is one."""
        left = {key: "" for key, value in self.source.items() if value and value != "None"}
        return dict(sorted({**left, **self.remarks}.items()))


def refuse_base(path: Path, family: str) -> UserError:
    return UserError(
        f"{path} trains {family}, which is not supported. To carry its other settings over to Stable Diffusion or to "
        f"a supported flow transformer, add recipe={SD} or recipe={FLOW}, and model.pretrained=<that base>."
    )
