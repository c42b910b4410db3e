"""Finding the fastest settings under which a run fits its GPU, with the same global batch size."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.planning.cards import Card
from lightning_diffusion.planning.estimate import Estimate
from lightning_diffusion.training.module import DiffusionModule

Overrides = dict[str, Any]  # by dotted key

# Peak rates leave out the passes that round and rescale, so int8 must save more than a little arithmetic.
_WORTHWHILE = 0.7
_INT8: Overrides = {"model.quantize": "int8"}
_SAMPLING_BATCHES = ("callbacks.previews.batch_size", "callbacks.fid.batch_size")


@dataclass(frozen=True)
class FitSearch:
    """The search for one run's settings on one card."""

    estimate: Callable[[Overrides], Estimate]
    settings: Mapping[str, Any]  # the run's, by dotted key
    module: DiffusionModule
    placement: Placement
    precision: str
    card: Card

    def fastest(self, may_quantize: bool) -> Overrides | None:
        """Returns the overrides that make the run fit and take the least time, or None.

        With `may_quantize`, a frozen base may be quantised for the speed of int8 products, even if it fits without.
        """
        found = self._in_int8() if may_quantize and self._gains_from_int8() else self._cheapest()
        if found is None:
            return None
        if recomputed := found.get("activation_checkpointing", self.settings["activation_checkpointing"]):
            found["activation_checkpointing"] = _least_recomputation(self.estimate, found, recomputed)
        return self._changes(found)

    def _changes(self, overrides: Overrides) -> Overrides:
        return {key: value for key, value in overrides.items() if self.settings.get(key) != value}

    def _gains_from_int8(self) -> bool:
        base = self.module.frozen_base
        if self.card.int8_tops is None or base is None or base.quantize != "none" or self.precision == "fp8":
            return False
        return self.estimate(_INT8).least_step_seconds < _WORTHWHILE * self.estimate({}).least_step_seconds

    def _in_int8(self) -> Overrides | None:
        more = replace(self, estimate=lambda overrides: self.estimate({**_INT8, **overrides}))._cheapest()
        found = None if more is None else {**_INT8, **more}
        # A quantised base is not sharded, so several GPUs may hold the plain one without the host's help.
        if self.placement.world_size > 1 and _needs_the_host(found):
            plain = self._cheapest()
            if found is None or not _needs_the_host(plain):
                return plain
        return found

    def _cheapest(self) -> Overrides | None:
        """Returns the first overrides that make the run fit, of those that cost more and more time.

        Smaller batches add no FLOPs, so they are tried before each costlier way to save memory.
        """
        if self.estimate({}).fits:
            return {}
        free = self._changes({f"model.{key}": value for key, value in self.module.memory_savings.free.items()})
        if free and self.estimate(free).peak >= self.estimate({}).peak:
            free = {}
        tried = []
        for rung in map(self._changes, _ladder(self.module, self.placement, partial(self._smaller_weights, free))):
            if rung not in tried:
                tried.append(rung)
                found = _with_smaller_batches(self.estimate, self.settings, {**free, **rung})
                if found is not None and self.estimate(found).fits:
                    return found
        return None

    def _smaller_weights(self, free: Overrides, rung: Overrides) -> Iterator[Overrides]:
        """Yields overrides that shrink the weights.

        A frozen base is quantised to int8, and then as few of its blocks as needed are swapped to the host. Without a
        frozen base, the trained weights are stored in bf16.
        """
        if (base := self.module.frozen_base) is None:
            if self.precision == "bf16-mixed" and self.module.memory_savings.bf16_weights:
                yield {**rung, "trainer.precision": "bf16-true"}
            return
        if self.precision == "fp8":
            return
        kind = "int8_weights" if self.card.is_gpu and self.card.int8_tops is None else "int8"
        rung = {**rung, "model.quantize": kind if base.quantize == "none" else base.quantize}
        yield rung
        least = {"data.batch_size": 1, **{key: 1 for key in _SAMPLING_BATCHES if self.settings.get(key)}}

        def excess(count: int) -> float:
            result = self.estimate({**free, **rung, **least, "model.swap_blocks": count})
            return result.peak - result.room

        # Estimates take seconds, so interpolate: beyond the two swap buffers, each block saves about the same memory.
        most = len(base.blocks)
        if most > 2 and excess(most) <= 0 < excess(0):
            count = min(most, 2 + math.ceil((most - 2) * excess(0) / (excess(0) - excess(most))))
            yield from ({**rung, "model.swap_blocks": more} for more in range(count, most + 1))


def _needs_the_host(found: Overrides | None) -> bool:
    return found is None or "model.swap_blocks" in found or "fsdp.cpu_offload" in found


def _least_recomputation(
    estimate: Callable[[Overrides], Estimate], found: Overrides, enough: bool | float
) -> bool | float:
    """Returns the smallest share of checkpointed blocks, in tenths, with which the run fits."""
    shares = [False, *(tenths / 10 for tenths in range(1, 10) if tenths / 10 < enough), enough]

    def fits(share: bool | float) -> bool:
        return estimate({**found, "activation_checkpointing": share}).fits

    if fits(False):
        return False
    return shares[bisect_left(shares, True, 1, len(shares) - 1, key=fits)]


def _ladder(
    module: DiffusionModule, placement: Placement, smaller: Callable[[Overrides], Iterator[Overrides]]
) -> Iterator[Overrides]:
    recomputed = {"activation_checkpointing": True}
    sharded: Overrides = {"trainer.strategy": "fsdp"}
    slow = {**recomputed, **{f"model.{key}": value for key, value in module.memory_savings.slow.items()}}
    yield from ({}, recomputed, slow)
    if placement.devices > 1:
        yield from (sharded, {**recomputed, **sharded}, {**slow, **sharded})
    if placement.nodes > 1:
        sharded = {**sharded, "fsdp.hybrid": False}
        yield from (sharded, {**recomputed, **sharded}, {**slow, **sharded})
    yield from smaller(slow)
    yield {**slow, **sharded, "fsdp.cpu_offload": True}


def _with_smaller_batches(
    estimate: Callable[[Overrides], Estimate], settings: Mapping[str, Any], rung: Overrides
) -> Overrides | None:
    batch, accumulation = settings["data.batch_size"], settings["trainer.accumulate_grad_batches"]
    steps = [
        {"data.batch_size": size, "trainer.accumulate_grad_batches": accumulation * batch // size}
        for size in range(batch - 1, 0, -1)
        if batch % size == 0
    ]
    sizes = {key: settings[key] for key in _SAMPLING_BATCHES if settings.get(key)}
    if not settings.get("callbacks.fid.every", 1):
        sizes.pop("callbacks.fid.batch_size", None)
    limits = [2**power for power in reversed(range((max(sizes.values(), default=1) - 1).bit_length()))]
    previews = [{key: limit for key, size in sizes.items() if size > limit} for limit in limits]
    found = dict(rung)
    for part, options in (("activations", [{}, *steps]), ("previews", [{}, *previews])):

        def fits(option: Overrides, part: str = part) -> bool:
            result = estimate({**found, **option})
            return result.peak_with(part) <= result.room

        if not fits(options[0]):
            if not fits(options[-1]):
                return None
            found.update(options[bisect_left(options, True, 1, len(options) - 1, key=fits)])
    return found
