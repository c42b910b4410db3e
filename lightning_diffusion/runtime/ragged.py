"""Batching text embeddings of different lengths. The lengths stay on the host, so reading them needs no GPU sync."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

ON_HOST = "@host"  # A batch leaves tensors whose names have this suffix on the host.
TEXT, LENGTHS = "text", f"lengths{ON_HOST}"
SLOTS = f"slots{ON_HOST}"  # for each reference image, how many of the text's tokens come before it


def padded(texts: Sequence[Tensor]) -> dict[str, Tensor]:
    """Zero-pads embeddings of shape (tokens, width) to one length, and returns their stack and their lengths."""
    lengths = [len(text) for text in texts]
    rows = [functional.pad(text, (0, 0, 0, max(lengths) - len(text))) for text in texts]
    with torch.autocast("cpu", enabled=False):  # In fp16, it would refuse to stack embeddings that are stored in bf16.
        return {TEXT: torch.stack(rows), LENGTHS: torch.tensor(lengths)}


def unpadded(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [text[:length] for text, length in zip(tensors[TEXT], tensors[LENGTHS].tolist(), strict=True)]


def reference_name(number: int) -> str:
    """Returns the name of a reference image's latents in a condition. In a batch it begins those of its tensors."""
    return f"reference{number}"
