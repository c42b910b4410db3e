"""LoRA and DoRA through peft, added in place so that a network keeps its class and its names."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.models.dora import CompilableDoRA

ADAPTER = "default"


@dataclass(frozen=True)
class Adapter:
    """Adds (alpha/rank)·B·A to a layer's weight."""

    rank: int
    alpha: float
    dora: bool = False

    @classmethod
    def of(cls, settings: MutableMapping[str, Any]) -> "Adapter | None":
        """From a module's `adapter`, `rank` and `alpha`. The last defaults to the rank, and is filled in."""
        settings["alpha"] = settings["alpha"] or float(settings["rank"])
        kind = settings["adapter"]
        return None if kind == "none" else cls(settings["rank"], settings["alpha"], kind == "dora")

    def add_to(self, network: nn.Module, targets: Sequence[str], key: str = "model.adapter") -> None:
        """Freeze `network`, and adapt each layer whose name ends in one of `targets`, which `key` names."""
        from peft import LoraConfig, inject_adapter_in_model

        settings = {"r": self.rank, "lora_alpha": self.alpha, "use_dora": self.dora, "init_lora_weights": "gaussian"}
        config = LoraConfig(target_modules=_matching(network, targets, key), **settings)
        inject_adapter_in_model(config, network.requires_grad_(False), ADAPTER)
        for layer in adapted_layers(network).values() if self.dora else ():
            layer.lora_variant[ADAPTER] = CompilableDoRA(layer.lora_variant[ADAPTER])
        for parameter in network.parameters():
            if parameter.requires_grad:  # peft gives adapters their base's precision, in which small updates vanish.
                parameter.data = parameter.data.float()


def _matching(network: nn.Module, targets: Sequence[str], key: str) -> list[str]:
    layers = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            ends = {
                ".".join(name.split(".")[-2 if name[-1].isdigit() and "." in name[-2:] else -1 :]) for name in layers
            }
            raise UserError(
                f"{key} names {target}, which is no linear or convolutional layer. {suggestion(target, ends)}"
            )
    return [name for name in layers if f".{name}".endswith(tuple(f".{target}" for target in targets))]


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}


def merge_adapters(network: nn.Module) -> None:
    """Fold the adapters into the weights, and put the plain layers back."""
    for name, layer in adapted_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    network.__dict__.pop("peft_config", None)
