"""Random numbers that depend on which example they are for, and on nothing else.

Each value is SplitMix64 (Steele, Lea and Flood, 2014) of a key and a counter. There is no state to save, a whole batch
is drawn at once on its own device, and an example's draws are the same in any batch, process or order.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_GAMMA, _MULTIPLIER_1, _MULTIPLIER_2 = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _top_bits(z: Tensor, count: int) -> Tensor:
    return (z >> (64 - count)) & ((1 << count) - 1)  # The mask undoes int64's sign extension.


def splitmix64(state: Tensor | int, counter: Tensor) -> Tensor:
    """Returns output number `counter` of the generator started at `state`, as int64."""
    z = (counter + 1) * _GAMMA + state
    z = (z ^ _top_bits(z, 34)) * _MULTIPLIER_1
    z = (z ^ _top_bits(z, 37)) * _MULTIPLIER_2
    return z ^ _top_bits(z, 33)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def example_keys(seed: int, purpose: str, positions: Tensor) -> Tensor:
    """Returns a random key for each position. Different purposes give unrelated keys."""
    return splitmix64(_digest(f"{seed}/{purpose}"), positions)


def shuffled(seed: int, purpose: str, count: int) -> Tensor:
    """Returns a permutation of 0 … count − 1 that stays the same across library versions."""
    return example_keys(seed, purpose, torch.arange(count)).argsort()


class ExampleRandom:
    """A random generator with a row per example. Each `name` is its own stream, so adding a draw changes no other."""

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys

    @classmethod
    def for_seeds(cls, seeds: Sequence[int], device: torch.device) -> "ExampleRandom":
        """Returns a generator with a row for each sample's seed. Its draws match in any batch and on any device."""
        keys = [example_keys(seed, "sample", torch.zeros(1, dtype=torch.int64)) for seed in seeds]
        return cls(torch.cat(keys).to(device))

    def branch(self, name: str) -> "ExampleRandom":
        """Returns an independent generator for the same examples."""
        return ExampleRandom(self._bits(f"branch {name}", 1)[:, 0])

    def _bits(self, name: str, count: int) -> Tensor:
        return splitmix64((self.keys ^ _digest(name))[:, None], torch.arange(count, device=self.keys.device))

    def uniform(self, name: str, *shape: int) -> Tensor:
        """Returns float32 values strictly between 0 and 1, of shape (examples, *shape)."""
        values = (_top_bits(self._bits(name, math.prod(shape)), 23).float() + 0.5) / 2**23
        return values.view(len(self.keys), *shape)

    def normal(self, name: str, *shape: int) -> Tensor:
        return torch.erfinv(2 * self.uniform(name, *shape) - 1) * math.sqrt(2)

    def permutation(self, name: str, count: int) -> Tensor:
        return self._bits(name, count).argsort(dim=1)
