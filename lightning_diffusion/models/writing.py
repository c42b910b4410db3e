"""Writing a pipeline, or a part of one."""

import json
from pathlib import Path
from typing import Any


def save_on_any_rank(saved: Any, folder: Path) -> None:
    """Calls `save_pretrained` so that it writes on any rank. In a process group, transformers writes only on rank 0."""
    for part in getattr(saved, "components", {"": saved}).values():
        if hasattr(part, "should_save_on_this_rank"):
            part.should_save_on_this_rank = bool
    saved.save_pretrained(folder)


class ModularParts:
    """The components of a modular diffusers pipeline, as attributes.

    diffusers' own index would hold the folder's path in every entry. It finds local components without that.
    """

    def __init__(self, pipeline_class: str, **components: Any) -> None:
        self.pipeline_class, self.components = pipeline_class, components
        vars(self).update(components)

    def save_pretrained(self, folder: Path) -> None:
        import diffusers

        blocks = getattr(diffusers, self.pipeline_class).default_blocks_name
        index: dict[str, Any] = {"_class_name": self.pipeline_class, "_blocks_class_name": blocks}
        for name, part in self.components.items():
            part.save_pretrained(folder / name)
            kind = [type(part).__module__.partition(".")[0], type(part).__name__]
            index[name] = [*kind, {"pretrained_model_name_or_path": ".", "subfolder": name, "type_hint": kind}]
        (folder / "modular_model_index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
