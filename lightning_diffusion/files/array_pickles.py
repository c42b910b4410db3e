"""Reading pickles that may hold NumPy arrays and plain containers, and nothing that runs code."""

import io
import pickle
from typing import Any

import numpy as np

from lightning_diffusion.errors import UserError, first_line


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return super().find_class("numpy._core.multiarray", name)
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only NumPy arrays are allowed")


def unpickle_arrays(data: bytes, name: str) -> Any:
    try:
        return _ArrayUnpickler(io.BytesIO(data), encoding="latin1").load()  # Python 2's arrays need that encoding.
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(f"Cannot read {name}: {first_line(error)}.") from error
