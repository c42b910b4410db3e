"""Each step's losses and gradient norm, left on the device until someone needs them.

Reading a value makes the host wait for the GPU, so steps are checked in arrears, and always before a save.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lightning_diffusion.cache.fault_lists import fault_list
from lightning_diffusion.errors import UserError
from lightning_diffusion.runtime import ranks


class DivergedError(UserError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}\nTraining stopped; nothing from that step on was saved, and earlier checkpoints are intact. "
            "Check the data, or lower optimizer.lr or set trainer.gradient_clip_val (see allow_changes to resume so)."
        )


@dataclass
class _Step:
    indices: list[int] = field(default_factory=list)
    terms: dict[str, list[Tensor]] = field(default_factory=dict)


class LossLog:
    def __init__(self) -> None:
        # The sum and count of each value since the window was last emptied. Part of a checkpoint.
        self.window: dict[str, list[float]] = {}
        self.latest_loss: float | None = None
        self._open = _Step()
        self._closed: dict[int, _Step] = {}

    @property
    def unflushed(self) -> int:
        return len(self._closed)

    def add_batch(self, indices: Sequence[int], terms: Mapping[str, Tensor]) -> None:
        self._open.indices += indices
        for name, values in terms.items():
            self._open.terms.setdefault(name, []).append(values.detach())

    def close_step(self, step: int, grad_norm: Tensor | None) -> None:
        if grad_norm is not None:
            self._open.terms["grad_norm"] = [grad_norm.reshape(1)]
        self._closed[step], self._open = self._open, _Step()

    def flush_losses(self, name_example: Callable[[int], str]) -> None:
        """Adds finished steps to the window, or raises at the first non-finite one. Every rank must call this."""
        if not self._closed:
            return
        mine = {
            number: (step.indices, {name: torch.cat(parts).float().cpu().numpy() for name, parts in step.terms.items()})
            for number, step in self._closed.items()
        }
        everyone = ranks.gather(mine)
        for number in mine:
            indices = np.concatenate([steps[number][0] for steps in everyone])
            terms = {name: np.concatenate([steps[number][1][name] for steps in everyone]) for name in mine[number][1]}
            _check(number, indices, terms, name_example)
            for name, values in terms.items():
                entry = self.window.setdefault(name, [0.0, 0])
                entry[0] += float(values.mean(dtype=np.float64))
                entry[1] += 1
            self.latest_loss = float(terms["loss"].mean()) if "loss" in terms else None
            del self._closed[number]

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.window.items()}

    def take_window(self) -> dict[str, float]:
        means, self.window = self.means(), {}
        return means


def _check(step: int, indices: np.ndarray, terms: Mapping[str, np.ndarray], name: Callable[[int], str]) -> None:
    losses = terms.get("loss", np.zeros(0))  # A module with a `training_step` of its own gives none.
    culprits = indices[~np.isfinite(losses)]
    if len(culprits):
        problem = f"Non-finite loss at step {step}, for these examples:"
    elif not np.isfinite(terms.get("grad_norm", 0.0)).all():
        problem = f"Non-finite gradient at step {step}. That step's examples, highest loss first:"
        culprits = indices[np.argsort(-losses)]
    else:
        return
    names = [name(index) for index in dict.fromkeys(culprits.tolist())]
    raise DivergedError(f"{problem}\n  " + fault_list(names, 10, "\n  "))
