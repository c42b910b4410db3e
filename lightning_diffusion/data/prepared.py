"""The folder that `prepare` writes."""

from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Generic, Self, TypeVar

from pydantic import BaseModel, ValidationError

from lightning_diffusion.errors import UserError, newer_format
from lightning_diffusion.files.atomic import locked, write_text
from lightning_diffusion.files.folders import visible_entries
from lightning_diffusion.files.partial import remove_partial_files
from lightning_diffusion.files.text import MAX_JSON_BYTES, decode_text, read_bytes

M = TypeVar("M", bound=BaseModel)


class PreparedSet(Generic[M]):
    """An output folder that is empty, or that `prepare` has written to before. As a context manager, it is locked.

    `marker` is the JSON file that describes the dataset, and `earlier` is its content if it exists. A dataset that
    writes its marker last names its other files in `parts`, so that an interrupted `prepare` can continue.
    """

    def __init__(self, marker: Path, kind: type[M], parts: Collection[str] = ()) -> None:
        self.folder, self.marker, self._lock = marker.parent, marker, ExitStack()
        self.earlier = read_versioned(marker, kind)
        names = {path.name for path in visible_entries(self.folder)} if self.folder.is_dir() else set()
        if not self.earlier and not names <= set(parts):
            raise UserError(f"out={self.folder} already holds other files. Choose an empty or new folder.")

    def __enter__(self) -> Self:
        self._lock.enter_context(locked(self.folder, "out"))
        remove_partial_files(self.folder)
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def mark(self, marker: M, indent: int | None = 2) -> None:
        write_text(self.marker, marker.model_dump_json(indent=indent) + "\n")


def read_versioned(path: Path, model: type[M]) -> M | None:
    """Reads and validates a JSON file that `prepare` wrote. Returns None if it does not exist."""
    if not path.is_file():
        return None
    try:
        return model.model_validate_json(decode_text(read_bytes(path, 4 * MAX_JSON_BYTES), path))
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["loc"] != ("format_version",))
        if problem["loc"] == ("format_version",):
            raise newer_format(path, problem["input"], model.model_fields["format_version"].default) from error
        detail = f"{'.'.join(map(str, problem['loc']))} {problem['msg']}".strip()
        raise UserError(f"{path} is not as `prepare` wrote it ({detail}). Restore it, or prepare again.") from error
