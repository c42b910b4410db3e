"""Turning a traced run into the memory needed per device and per node, and a lower bound on the time per step."""

from dataclasses import dataclass

from torch import nn

from lightning_diffusion.planning.cards import GIB, Card
from lightning_diffusion.planning.rehearsal import Pass, Rehearsal

_PREFETCHED = 2  # batches for each loader worker
_WORKER_BYTES, _CUDA_HOST_BYTES = 0.1 * GIB, 1.5 * GIB
# Measured with glibc on a CPU: the kernels' code and buffers, and the allocator's gaps between activations.
_CPU_BYTES, _CPU_GAPS = 0.13 * GIB, 0.2


@dataclass(frozen=True, kw_only=True)
class RunLayout:
    """How a run is divided over batches and devices, and what it keeps in memory besides the model."""

    batch_size: int
    accumulation: int
    devices: int
    nodes: int
    shards: int | None  # with FSDP
    offloaded: bool
    averages: int  # EMA copies of the trainable weights
    swaps_average: bool  # whether evaluation copies the live weights to swap in the EMA
    preview_batch: int  # 0 if nothing is sampled
    workers: int
    tf32: bool
    fp8: bool

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A run's estimated needs. Sizes are in bytes: `parts` is per device, and `host` is per node."""

    parts: dict[str, float]
    host: float
    checkpoint: float
    sampling: float | None  # on one device without training, if the run samples
    flops: tuple[float, float]  # of an optimizer step on all devices, with the smallest and the largest batches
    least_step_seconds: float
    room: float
    host_room: float

    def peak_with(self, part: str) -> float:
        return _peak_with(self.parts, part)

    @property
    def peak(self) -> float:
        return _peak_with(self.parts, "activations", "previews")

    @property
    def fits(self) -> bool:
        return self.peak <= self.room and self.host <= self.host_room


def _peak_with(parts: dict[str, float], *passing: str) -> float:
    """Returns the peak GPU memory: what stays allocated, such as weights, plus the largest of the `passing` parts.

    Those are a step's activations and a preview's, which are never allocated at the same time.
    """
    lasting = sum(size for name, size in parts.items() if name not in ("activations", "previews"))
    return lasting + max(parts[name] for name in passing)


def estimate(rehearsal: Rehearsal, layout: RunLayout, card: Card, libraries: float) -> Estimate:
    """Estimates a run's memory and speed on `card`. `libraries` is the bytes a process holds without a model."""
    shards = layout.shards or 1
    # The preview is traced first, since what it loads may stay in memory for the steps that follow.
    preview = rehearsal.preview(layout.preview_batch) if layout.preview_batch else None
    passes = rehearsal.step(layout.batch_size, layout.accumulation * layout.world_size > 1 or bool(layout.shards))
    state = {
        "weights": (rehearsal.weights - rehearsal.packed) / shards,
        "gradients": rehearsal.gradients / shards,
        "optimizer": rehearsal.optimizer / shards,
        "ema": layout.averages * rehearsal.average / shards,
    }
    set_aside = rehearsal.gradients / shards if layout.swaps_average else 0.0
    offloaded = sum(state.values()) + set_aside if layout.offloaded and card.is_gpu else 0
    if offloaded:
        state, set_aside = dict.fromkeys(state, 0.0), 0
    state["weights"] += rehearsal.packed
    gathered = _gathered(rehearsal) if layout.shards else 0
    parts = {
        **state,
        "activations": max(max(one.card for one in passes) + gathered, rehearsal.optimizer_scratch / shards),
        "previews": set_aside + (preview.card + gathered if preview else 0),
    }
    if not card.is_gpu:
        parts["weights"] += rehearsal.swapped
        parts["overhead"] = _CPU_BYTES + _CPU_GAPS * parts["activations"] + max(one.host for one in passes)
    checkpoint = rehearsal.stored + rehearsal.optimizer + layout.averages * rehearsal.average
    loader = layout.workers * (_WORKER_BYTES + _PREFETCHED * max(one.batch for one in passes))
    running = offloaded + loader + max(one.host for one in [*passes, *filter(None, [preview])])
    saving = checkpoint if layout.shards else 0  # Rank 0 gathers it. Otherwise tensors are written one at a time.
    if card.is_gpu:
        starting = rehearsal.weights + rehearsal.optimizer  # Every rank restores a checkpoint on the host.
        host = layout.devices * (libraries + _CUDA_HOST_BYTES + rehearsal.swapped + max(starting, running)) + saving
        room = card.usable_gib * GIB
    else:
        room = (card.usable_gib * GIB - saving) / layout.devices - libraries - loader
        host = layout.devices * (libraries + loader + _peak_with(parts, "activations", "previews")) + saving
    totals = [sum(one.flops.values()) * layout.accumulation * layout.world_size for one in passes]
    return Estimate(
        parts=parts,
        host=host,
        checkpoint=checkpoint,
        sampling=rehearsal.weights + preview.card if preview else None,
        flops=(min(totals), max(totals)),
        least_step_seconds=layout.accumulation * min(_seconds(one, layout, card) for one in passes),
        room=room,
        host_room=card.host_gib * GIB,
    )


def _seconds(one: Pass, layout: RunLayout, card: Card) -> float:
    return sum(count / card.flops_per_second(dtype, layout.tf32, layout.fp8) for dtype, count in one.flops.items())


def _gathered(rehearsal: Rehearsal) -> float:
    """Returns the bytes that FSDP holds unsharded.

    These are the weights outside any block, those of the running block and the next, and their float32 gradients.
    """

    def size(weights: list[nn.Parameter]) -> int:
        return sum(weight.numel() * (weight.itemsize + (4 if weight.requires_grad else 0)) for weight in weights)

    blocks = [size(list(block.parameters())) for block in rehearsal.module.blocks()]
    return size(list(rehearsal.module.parameters())) - sum(blocks) + 2 * max(blocks)
