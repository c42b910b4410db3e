"""The export format that every module has, and what the others share."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_diffusion.errors import UserError
from lightning_diffusion.export.privacy import publishable
from lightning_diffusion.export.weights_file import description
from lightning_diffusion.files.tensors import save_tensors

Exporters = dict[str, Callable[[Path], None]]  # for each format, a function of the destination; the default is first


def write_export(module: Any, out: Path, weights: Mapping[str, Tensor], **settings: Any) -> None:
    """Writes `format=safetensors`, with `settings` in the place of the model's own."""
    save_tensors(out, weights, description_of(module, settings))


def description_of(module: Any, settings: Mapping[str, Any] | None = None, **further: Any) -> dict[str, str]:
    """Returns the metadata from which the verbs can build the model again."""
    settings = {**dict.fromkeys(module.unexported_keys), **(settings or {})}
    config = module.run.config_of(module).with_section("model", settings).plain()
    unexported = tuple(f"model.{key}/" for key in module.unexported_keys)
    contents = {name: content for name, content in module.run.contents.items() if not name.startswith(unexported)}
    published = publishable(config, module.exported_data_keys, module.run.export.captions)
    if "layout" in further and not module.run.export.captions:  # This is the file that people share.
        published["sample"].pop("negative_prompt", None)
    return description(published, contents, **further)


def refuse_subclass(module: Any, format_name: str) -> None:
    """Refuses a format that brings its own sampling code, which knows nothing of what a subclass has changed."""
    ours = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("lightning_diffusion."))
    if ours is not type(module):
        raise UserError(
            f"format={format_name} samples as {ours.__name__} does, and this is a {type(module).__name__}. Use "
            "format=safetensors. If only its training differs, add "
            f"model._target_=lightning_diffusion.{ours.__name__}."
        )
