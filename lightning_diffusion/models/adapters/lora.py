"""LoRA and DoRA through peft, and LoKr. They are added in place so that a network keeps its class and its names."""

from collections.abc import Collection, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import PositiveInt
from torch import nn

from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.adapters.dora import CompilableDoRA, adapted_norm
from lightning_diffusion.models.adapters.lokr import LoKrLayer, lokr_layers, smaller_factor

ADAPTER = "default"

# Name endings of layers, each with the rows and columns of their LoKr's first factor, and then of its second.
LoKrShapes = Sequence[tuple[str, PositiveInt, PositiveInt, PositiveInt, PositiveInt]]


@dataclass(frozen=True)
class Adapter:
    """The settings of a LoRA or DoRA, which adds (alpha/rank)·B·A to a layer's weight, or of a LoKr."""

    rank: int
    alpha: float
    kind: Literal["lora", "dora", "lokr"] = "lora"
    lokr_factor: int = -1
    lokr_shapes: LoKrShapes = ()

    @classmethod
    def of(cls, settings: MutableMapping[str, Any]) -> "Adapter | None":
        """Returns the adapter that `settings` describe, if any. An unset `alpha` is set to the rank, in place."""
        settings["alpha"] = settings["alpha"] or float(settings["rank"])
        if (kind := settings["adapter"]) == "none":
            return None
        lokr = settings.get("lokr_factor") or -1, settings.get("lokr_shapes") or ()
        return cls(settings["rank"], settings["alpha"], kind, *lokr)

    @property
    def dora(self) -> bool:
        return self.kind == "dora"

    def add_to(self, network: nn.Module, targets: Sequence[str], key: str = "model.adapter") -> None:
        """Freezes `network`, and adapts each layer whose name ends in one of `targets`, the setting `key`."""
        names = _matching(network.requires_grad_(False), targets, key)
        if self.kind == "lokr":
            self._add_lokr(network, names)
        else:
            self._add_lora(network, names)

    def _add_lokr(self, network: nn.Module, names: Sequence[str]) -> None:
        # Two text encoders have layers of the same name and of different widths.
        given = {
            (name, rows * more_rows, columns * more_columns): (rows, columns)
            for ending, rows, columns, more_rows, more_columns in self.lokr_shapes
            for name in named_by(names, [ending])
        }
        for name in names:
            layer: Any = network.get_submodule(name)
            outputs, inputs = layer.weight.shape[:2]
            usual = smaller_factor(outputs, self.lokr_factor), smaller_factor(inputs, self.lokr_factor)
            first = given.get((name, outputs, inputs), usual)
            network.set_submodule(name, LoKrLayer(layer, first, self.rank, self.alpha))

    def _add_lora(self, network: nn.Module, names: list[str]) -> None:
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners import lora

        from lightning_diffusion.models.adapters.fast_lora import FastLoraLinear

        settings = {"r": self.rank, "lora_alpha": self.alpha, "use_dora": self.dora}
        # peft's default initialisation is that of kohya's scripts: Kaiming-uniform A and zero B.
        inject_adapter_in_model(LoraConfig(target_modules=names, **settings), network, ADAPTER)
        for layer in adapted_layers(network).values():
            if self.dora:
                layer.lora_variant[ADAPTER] = CompilableDoRA(layer.lora_variant[ADAPTER])
            elif type(layer) is lora.Linear:
                layer.__class__ = FastLoraLinear
        for parameter in network.parameters():
            if parameter.requires_grad:  # peft gives adapters their base's precision, in which small updates vanish.
                parameter.data = parameter.data.float()


def _matching(network: nn.Module, targets: Sequence[str], key: str) -> list[str]:
    layers = adaptable_layers(network)
    for target in targets:
        if not named_by(layers, [target]):
            ends = {
                ".".join(name.split(".")[-2 if name[-1].isdigit() and "." in name[-2:] else -1 :]) for name in layers
            }
            raise UserError(
                f"{key} names {target}, which is no linear or convolutional layer. {suggestion(target, ends)}"
            )
    return named_by(layers, targets)


def named_by(layers: Collection[str], targets: Collection[str]) -> list[str]:
    endings = tuple(f".{target}" for target in targets)
    return [name for name in layers if f".{name}".endswith(endings)]


def target_endings(network: nn.Module, chosen: Collection[str]) -> list[str]:
    """Returns the shortest name suffixes that select exactly the `chosen` layers."""

    def endings(name: str) -> list[str]:
        pieces = name.split(".")
        return [".".join(pieces[start:]) for start in reversed(range(len(pieces))) if not pieces[start].isdigit()]

    taken = {ending for name in set(adaptable_layers(network)).difference(chosen) for ending in endings(name)}
    return sorted({next((ending for ending in endings(name) if ending not in taken), name) for name in chosen})


def adaptable_layers(network: nn.Module) -> dict[str, Any]:
    return {
        name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
    }


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}


def start_magnitudes(network: nn.Module) -> None:
    """Initialises the DoRA magnitudes that are still NaN because the adapter was added before its base was loaded."""
    for layer in adapted_layers(network).values():
        magnitude = layer.lora_magnitude_vector[ADAPTER].weight if layer.use_dora[ADAPTER] else None
        if magnitude is not None and not magnitude.is_meta and magnitude.isnan().all():
            magnitude.data = adapted_norm(layer, ADAPTER).view_as(magnitude)


def refuse_zero_rows(network: nn.Module) -> None:
    """Refuses a DoRA layer with a row of zeros: DoRA divides each row by its norm, in every program that loads it."""
    for name, layer in adapted_layers(network).items():
        magnitude = layer.lora_magnitude_vector[ADAPTER].weight if layer.use_dora[ADAPTER] else None
        if magnitude is not None and not magnitude.is_meta and not magnitude.all():
            raise UserError(
                f"The base's layer {name} has a row of zeros, which DoRA cannot normalise. "
                "Use model.adapter=lora, or leave that layer out of the targets."
            )


def set_strength(network: nn.Module, strength: float) -> None:
    """Sets each adapted weight to W + strength·(W′ − W), as in ComfyUI. Only for sampling: exports would be wrong."""
    layers, others = adapted_layers(network), lokr_layers(network)
    if not (layers or others):
        raise UserError("lora_scale needs a run with an adapter, such as model.adapter=lora.")
    for other in others.values():
        other.strength = strength
    for layer in layers.values():
        if layer.use_dora[ADAPTER]:
            layer.lora_variant[ADAPTER].strength = strength
        else:
            layer.set_scale(ADAPTER, strength)


@contextmanager
def without_adapters(network: nn.Module) -> Iterator[None]:
    """Makes a network that is being trained compute as its base does, within the block."""
    set_strength(network, 0.0)
    try:
        yield
    finally:
        set_strength(network, 1.0)


def merge_adapters(network: nn.Module) -> None:
    """Merges the adapters into the weights, and puts the plain layers back."""
    for name, layer in adapted_layers(network).items():
        weight, dtype = layer.get_base_layer().weight, layer.get_base_layer().weight.dtype
        weight.data = weight.data.float()  # In 16 bits, peft would round the update and then the sum.
        layer.merge()
        weight.data = weight.data.to(dtype)
        network.set_submodule(name, layer.get_base_layer())
    for name, other in lokr_layers(network).items():
        network.set_submodule(name, other.merged())
    network.__dict__.pop("peft_config", None)
