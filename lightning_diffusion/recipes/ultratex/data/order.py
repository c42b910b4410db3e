"""An order in which the examples of a step have about as many tokens each, so that no rank waits for another."""

from collections.abc import Sequence

import numpy as np

from lightning_diffusion.diffusion.randomness import shuffled
from lightning_diffusion.recipes.ultratex.data.assets import VARIANTS


class LengthOrder:
    """A data order that puts assets of similar foreground ratio into the same step.

    Each pass takes every asset once, in one of its variants, so a step is not filled with copies of one object. A pass
    is sorted by foreground ratio, with jitter so that the groups vary, and cut into steps, which are shuffled. The few
    examples that share a step with another pass are chosen at random.
    """

    def __init__(self, ratios: Sequence[float], seed: int, global_batch: int, start: int = 0) -> None:
        self.ratios, self.seed, self.batch = np.round(ratios, 4), seed, global_batch
        self.origin = start % global_batch  # Not 0 if the batch size was changed on resuming.
        self._number, self._assets = -1, np.empty(0, int)

    def steps_for(self, epochs: int, batch: int) -> int:
        return -(-epochs * VARIANTS * len(self.ratios) // batch)

    def __getitem__(self, position: int) -> int:
        number, offset = divmod(position, len(self.ratios))
        if number != self._number:
            self._number, self._assets = number, self._deal(number)
        asset = int(self._assets[offset])
        return asset * VARIANTS + (asset + number) % VARIANTS

    def _deal(self, number: int) -> np.ndarray:
        def shuffle(purpose: str, count: int) -> np.ndarray:
            return shuffled(self.seed, f"{purpose} {number}", count).numpy()

        count = len(self.ratios)
        head = min(count, (self.origin - number * count) % self.batch)
        steps = (count - head) // self.batch
        assets = shuffle("assets", count)
        body = assets[head : head + steps * self.batch]
        body[:] = body[np.argsort(self.ratios[body], kind="stable")]
        body[:] = body[
            np.argsort(np.arange(len(body)) + shuffle("jitter", len(body)) % (2 * self.batch), kind="stable")
        ]
        body[:] = body.reshape(steps, self.batch)[shuffle("steps", steps)].flatten()
        return assets
