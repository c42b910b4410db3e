"""What another program's adapter adds to each weight, and one adapter of ours that adds the same."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lightning_diffusion.errors import UserError
from lightning_diffusion.models.adapters.lora import ADAPTER, Adapter, target_endings
from lightning_diffusion.models.adapters.writing import Networks

Ranges = Sequence[tuple[int, int]]
# The alpha that a file notes outside its tensors, if any, and whether it is divided by the rank's root.
StatedAlpha = tuple[float | None, bool]


class Layer(NamedTuple):
    part: str
    name: str
    shape: tuple[int, ...]  # of its weight


Converted = tuple[Adapter, dict[Layer, dict[str, Tensor]]]


class LowRankUpdate(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None

    def rows(self, ranges: Ranges) -> "LowRankUpdate":
        magnitude = None if self.magnitude is None else _rows(self.magnitude.flatten(), ranges)
        return self._replace(up=_rows(self.up, ranges), magnitude=magnitude)


class KroneckerUpdate(NamedTuple):
    first: Tensor  # with the scale
    second: Tensor  # with a convolution's kernel among its columns

    def rows(self, ranges: Ranges) -> "KroneckerUpdate":
        """Returns the update of these rows. If they cut through a block of the product, `second` holds all of it."""
        block = len(self.second)
        if any(end % block for ends in ranges for end in ends):
            return KroneckerUpdate(torch.ones(1, 1), _rows(torch.kron(self.first, self.second), ranges))
        return self._replace(first=_rows(self.first, [(start // block, stop // block) for start, stop in ranges]))


def _rows(tensor: Tensor, ranges: Ranges) -> Tensor:
    return torch.cat([tensor[start:stop] for start, stop in ranges])


def _misfit(origin: str, found: tuple[int, int], wanted: tuple[int, int]) -> UserError:
    return UserError(f"{origin} is for a weight of shape {found}, and model.pretrained has {wanted}.")


def low_rank_update(origin: str, entry: Mapping[str, Tensor], shape: tuple[int, int], stated: StatedAlpha) -> Any:
    if not {"down", "up"} <= entry.keys() or min(entry["down"].ndim, entry["up"].ndim) < 2:
        raise UserError(f"{origin} lacks one of its two matrices.")
    down, up = entry["down"].flatten(1), entry["up"].flatten(1)
    found, magnitude, rank = (len(up), down.shape[1]), entry.get("magnitude"), len(down)
    if found != shape or up.shape[1] != rank or (magnitude is not None and magnitude.numel() != len(up)):
        raise _misfit(origin, found, shape)
    alpha = float(entry["alpha"].flatten()[0]) if "alpha" in entry else stated[0]
    scale = (alpha or rank) / (math.sqrt(rank) if stated[1] else rank)  # To kohya, an alpha of 0 is the rank.
    return LowRankUpdate(down, up, scale, magnitude)


def kronecker_update(origin: str, entry: Mapping[str, Tensor], shape: tuple[int, int], stated: StatedAlpha) -> Any:
    """Reads a LoKr by ComfyUI's rule: alpha/rank applies only if one of the factors is a low-rank product."""
    factors, rank = [], None
    for name in ("w1", "w2"):
        try:
            if name in entry:
                factors.append(entry[name].flatten(1))
            else:
                factors.append(entry[f"{name}_a"] @ entry[f"{name}_b"].flatten(1))
                rank = len(entry[f"{name}_b"])
        except (KeyError, IndexError, RuntimeError) as error:
            raise UserError(f"{origin} lacks a whole lokr_{name}.") from error
    first, second = factors
    if (found := (len(first) * len(second), first.shape[1] * second.shape[1])) != shape:
        raise _misfit(origin, found, shape)
    scale = float(entry["alpha"].flatten()[0]) / rank if rank and "alpha" in entry else 1.0
    return KroneckerUpdate(first * scale, second)


def as_lora(updates: Mapping[Layer, LowRankUpdate], networks: Networks) -> Converted:
    """Gives all layers one rank and alpha without changing their effect: it pads lower ranks, and rescales B."""
    rank = max(len(update.down) for update in updates.values())
    ((scale, _),) = Counter(update.scale for update in updates.values()).most_common(1)
    weights = {}
    for layer, update in updates.items():
        spare, ones = rank - len(update.down), [1] * (len(layer.shape) - 2)
        down = functional.pad(update.down, (0, 0, 0, spare)).view(rank, *layer.shape[1:])
        up = functional.pad(update.up * (update.scale / scale), (0, spare)).view(-1, rank, *ones)
        halves = {"lora_A": down, "lora_B": up}
        if update.magnitude is not None:
            halves["lora_magnitude_vector"] = update.magnitude.view(1, -1, *ones) if ones else update.magnitude
        weights[layer] = {f"{half}.{ADAPTER}.weight": tensor for half, tensor in halves.items()}
    return Adapter(rank, round(scale * rank, 6), "lora" if update.magnitude is None else "dora"), weights


def as_lokr(updates: Mapping[Layer, KroneckerUpdate], networks: Networks) -> Converted:
    """Returns a LoKr with each layer's own shape of W₁, and a rank at which every W₂ is whole."""
    weights, alike = {}, defaultdict(list)
    for layer, (first, second) in updates.items():
        weights[layer] = {"lokr_w1": first, "lokr_w2": second.reshape(len(second), -1, *layer.shape[2:])}
        alike[layer.part, (*first.shape, *weights[layer]["lokr_w2"].shape[:2])].append(layer.name)
    rank = max(max(own["lokr_w2"].shape[:2]) for own in weights.values())
    shapes: set[Any] = {
        (end, *sizes) for (part, sizes), names in alike.items() for end in target_endings(networks[part], names)
    }
    return Adapter(rank, float(rank), "lokr", lokr_shapes=sorted(shapes)), weights
