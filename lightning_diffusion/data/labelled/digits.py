"""The built-in data: 1,797 handwritten 8×8 digits (Alpaydin and Kaynak, UCI), as scikit-learn ships them."""

import numpy as np

from lightning_diffusion.data.labelled.idx import resized
from lightning_diffusion.data.labelled.source import ArraySource, LabelledDataset

DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def open_digits(resolution: int | None = None) -> LabelledDataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    return LabelledDataset(
        "built-in digits", ArraySource(resized(pixels, resolution), digits.target, "built-in digits")
    )
