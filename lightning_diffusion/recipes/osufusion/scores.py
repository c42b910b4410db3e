"""How well two lists of onsets agree."""

from collections.abc import Sequence

import numpy as np


def matches(
    found: Sequence[float] | np.ndarray, truth: Sequence[float] | np.ndarray, tolerance: float
) -> list[tuple[int, int]]:
    """Returns a largest one-to-one matching within `tolerance`, as pairs of indices into the two sorted lists."""
    pairs, i, j = [], 0, 0
    while i < len(found) and j < len(truth):
        if abs(found[i] - truth[j]) <= tolerance:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif found[i] < truth[j]:
            i += 1
        else:
            j += 1
    return pairs


def onset_f1(found: np.ndarray, truth: np.ndarray, tolerance: float = 25) -> float:
    """Returns the onset F1 score over the true map's span, since where a map begins and ends is the mapper's choice."""
    if not len(truth):
        return float(not len(found))
    found = found[(found >= truth[0] - tolerance) & (found <= truth[-1] + tolerance)]
    return 2 * len(matches(found, truth, tolerance)) / (len(found) + len(truth))
