"""LoRA and DoRA through peft, added in place so that a network keeps its class and its names."""

from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.adapters.dora import CompilableDoRA, adapted_norm

ADAPTER = "default"


@dataclass(frozen=True)
class Adapter:
    """The settings of a LoRA or DoRA, which adds (alpha/rank)·B·A to a layer's weight."""

    rank: int
    alpha: float
    dora: bool = False

    @classmethod
    def of(cls, settings: MutableMapping[str, Any]) -> "Adapter | None":
        """Returns the adapter that `settings` describe, if any. An unset `alpha` is set to the rank, in place."""
        settings["alpha"] = settings["alpha"] or float(settings["rank"])
        kind = settings["adapter"]
        return None if kind == "none" else cls(settings["rank"], settings["alpha"], kind == "dora")

    def add_to(self, network: nn.Module, targets: Sequence[str], key: str = "model.adapter") -> None:
        """Freezes `network`, and adapts each layer whose name ends in one of `targets`, the setting `key`."""
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners import lora

        from lightning_diffusion.models.adapters.fast_lora import FastLoraLinear

        settings = {"r": self.rank, "lora_alpha": self.alpha, "use_dora": self.dora}
        # peft's default initialisation is that of kohya's scripts: Kaiming-uniform A and zero B.
        config = LoraConfig(target_modules=_matching(network, targets, key), **settings)
        inject_adapter_in_model(config, network.requires_grad_(False), ADAPTER)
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
    if not (layers := adapted_layers(network)):
        raise UserError("lora_scale needs a run with model.adapter=lora or dora.")
    for layer in layers.values():
        if layer.use_dora[ADAPTER]:
            layer.lora_variant[ADAPTER].strength = strength
        else:
            layer.set_scale(ADAPTER, strength)


def merge_adapters(network: nn.Module) -> None:
    """Merges the adapters into the weights, and puts the plain layers back."""
    for name, layer in adapted_layers(network).items():
        weight, dtype = layer.get_base_layer().weight, layer.get_base_layer().weight.dtype
        weight.data = weight.data.float()  # In 16 bits, peft would round the update and then the sum.
        layer.merge()
        weight.data = weight.data.to(dtype)
        network.set_submodule(name, layer.get_base_layer())
    network.__dict__.pop("peft_config", None)
