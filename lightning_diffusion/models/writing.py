"""Writing a pipeline, or a part of one, into the cache."""

from pathlib import Path
from typing import Any


def save_on_any_rank(saved: Any, folder: Path) -> None:
    """Calls `save_pretrained` so that it writes on any rank. In a process group, transformers writes only on rank 0."""
    for part in getattr(saved, "components", {"": saved}).values():
        if hasattr(part, "should_save_on_this_rank"):
            part.should_save_on_this_rank = bool
    saved.save_pretrained(folder)
