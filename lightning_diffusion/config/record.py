"""A run's `config.yaml`: every value, with a record of those that were derived from others.

A derived value, such as the class count or a reference like `${run_dir}`, is right only for the run that derived it.
When the file is used as a job, such a value is derived again, unless the user has edited it.
"""

from collections.abc import Mapping
from typing import Any

from lightning_diffusion.config.compose import Config, flatten
from lightning_diffusion.config.origin import Origin
from lightning_diffusion.config.schema import TrainConfig
from lightning_diffusion.config.sections import as_plain

# For each dotted key, its `value` in the file and, if the key was there before, what it `was`.
Derived = dict[str, dict[str, Any]]


def as_record(config: TrainConfig, start: TrainConfig, origin: Origin, earlier: Derived | None = None) -> Config:
    """Returns the content of `config.yaml`.

    Args:
        start: The configuration before the data and the model completed it.
        earlier: What the run's earlier launches derived, and this one has taken from the checkpoint.
    """
    values = config.plain()
    now, before = flatten(values), flatten(start.plain())
    derived = {key: entry for key, entry in unedited(earlier or {}, values).items() if not origin.gives(key)}
    for key, value in now.items():
        if key not in before:
            derived[key] = {"value": value}
        elif before[key] != value:
            derived[key] = {"value": value, "was": before[key]}
    for key, source in origin.references.items():
        if key in now and key != "run_dir" and (source == "run_dir" or now[key] == now.get(source)):
            derived[key] = {"value": now[key], "was": f"${{{source}}}"}

    # A key of the user's own has no meaning in the file unless a reference to it is recorded.
    referred_to = [str(entry.get("was")).strip("${}").partition(".")[0] for entry in derived.values()]
    unused = [key for key in config.model_extra or {} if key not in referred_to]
    kept = {key: value for key, value in values.items() if key not in unused}
    # A copy, or YAML would write a list once under an anchor, and editing it would edit its record too.
    return {**kept, "derived": as_plain(derived)}


def unedited(derived: Derived, values: Mapping[str, Any]) -> Derived:
    """Returns the entries whose keys still have the recorded value."""
    flat = flatten(values)
    return {key: entry for key, entry in derived.items() if key in flat and flat[key] == entry["value"]}
