"""Finding the fastest settings under which a run fits its GPU, with the same global batch size."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from lightning_diffusion.distributed.placement import Placement
from lightning_diffusion.planning.estimate import Estimate
from lightning_diffusion.training.module import DiffusionModule

Overrides = dict[str, Any]  # by dotted key

# Peak rates leave out the passes that round and rescale, so int8 must save more than a little arithmetic.
_WORTHWHILE = 0.7
_SAMPLING_BATCHES = ("callbacks.previews.batch_size", "callbacks.fid.batch_size")


def fastest_fit(
    estimate: Callable[[Overrides], Estimate],
    settings: Mapping[str, Any],
    module: DiffusionModule,
    placement: Placement,
    precision: str,
    may_quantize: bool,
    int8_kind: str,
) -> Overrides | None:
    """Returns the overrides that make the run fit and take the least time, or None.

    Args:
        settings: The run's, by dotted key.
        may_quantize: Whether a frozen base may be quantised for the speed of int8 products, even if it fits without.
        int8_kind: The `model.quantize` that saves memory best on this card: `int8` or `int8_weights`.
    """
    starts: list[Overrides] = [{}]
    if may_quantize and module.frozen_base and module.frozen_base.quantize == "none" and precision != "fp8":
        quantized = {"model.quantize": "int8"}
        if estimate(quantized).least_step_seconds < _WORTHWHILE * estimate({}).least_step_seconds:
            starts.insert(0, quantized)

    def search(start: Overrides) -> Overrides | None:
        more = _cheapest_fit(lambda one: estimate({**start, **one}), settings, module, placement, precision, int8_kind)
        return None if more is None else {**start, **more}

    found = search(starts[0])
    # A quantised base is not sharded, so several GPUs may hold the plain one without the host's help.
    if len(starts) > 1 and placement.world_size > 1 and _needs_the_host(found):
        plain = search({})
        found = plain if found is None or not _needs_the_host(plain) else found
    if found is None:
        return None
    if recomputed := found.get("activation_checkpointing", settings["activation_checkpointing"]):
        found["activation_checkpointing"] = _least_recomputation(estimate, found, recomputed)
    return {key: value for key, value in found.items() if settings.get(key) != value}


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


def _cheapest_fit(
    estimate: Callable[[Overrides], Estimate],
    settings: Mapping[str, Any],
    module: DiffusionModule,
    placement: Placement,
    precision: str,
    int8_kind: str,
) -> Overrides | None:
    """Returns the first overrides that make the run fit, of those that cost more and more time.

    Smaller batches add no FLOPs, so they are tried before each costlier way to save memory.
    """
    if estimate({}).fits:
        return {}

    def new(overrides: Overrides) -> Overrides:
        return {key: value for key, value in overrides.items() if settings.get(key) != value}

    free = new({f"model.{key}": value for key, value in module.memory_savings.free.items()})
    if free and estimate(free).peak >= estimate({}).peak:
        free = {}
    tried = []
    for rung in map(
        new,
        _ladder(module, placement, partial(_smaller_weights, estimate, settings, module, precision, int8_kind, free)),
    ):
        if rung not in tried:
            tried.append(rung)
            found = _with_smaller_batches(estimate, settings, {**free, **rung})
            if found is not None and estimate(found).fits:
                return found
    return None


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


def _smaller_weights(
    estimate: Callable[[Overrides], Estimate],
    settings: Mapping[str, Any],
    module: DiffusionModule,
    precision: str,
    int8_kind: str,
    free: Overrides,
    rung: Overrides,
) -> Iterator[Overrides]:
    """Yields overrides that shrink the weights.

    A frozen base is quantised to int8, and then as few of its blocks as needed are swapped to the host. Without a
    frozen base, the trained weights are stored in bf16.
    """
    if (base := module.frozen_base) is None:
        if precision == "bf16-mixed" and module.memory_savings.bf16_weights:
            yield {**rung, "trainer.precision": "bf16-true"}
        return
    if precision == "fp8":
        return
    rung = {**rung, "model.quantize": int8_kind if base.quantize == "none" else base.quantize}
    yield rung
    least = {"data.batch_size": 1, **{key: 1 for key in _SAMPLING_BATCHES if settings.get(key)}}

    def excess(count: int) -> float:
        result = estimate({**free, **rung, **least, "model.swap_blocks": count})
        return result.peak - result.room

    # Estimates take seconds, so interpolate: beyond the two swap buffers, each block saves about the same memory.
    most = len(base.blocks)
    if most > 2 and excess(most) <= 0 < excess(0):
        count = min(most, 2 + math.ceil((most - 2) * excess(0) / (excess(0) - excess(most))))
        yield from ({**rung, "model.swap_blocks": more} for more in range(count, most + 1))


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
