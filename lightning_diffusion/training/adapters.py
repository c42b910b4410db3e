"""LoRA and DoRA through peft, added in place so that a network keeps its class and its names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lightning_diffusion.data.tensor_files import save_tensors
from lightning_diffusion.errors import UserError, suggestion
from lightning_diffusion.files import atomic_folder
from lightning_diffusion.training.dora import CompilableDoRA

ADAPTER = "default"


def add_adapters(network: nn.Module, targets: Sequence[str], rank: int, alpha: float, dora: bool, key: str) -> None:
    """Freeze `network`, and adapt each layer whose name ends in one of `targets`. Every target must match something."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            ends = {
                ".".join(name.split(".")[-2 if name[-1].isdigit() and "." in name[-2:] else -1 :]) for name in layers
            }
            raise UserError(
                f"{key} names {target}, which is no linear or convolutional layer. {suggestion(target, ends)}"
            )
    chosen = [name for name in layers if f".{name}".endswith(tuple(f".{target}" for target in targets))]
    network.requires_grad_(False)
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=chosen, use_dora=dora, init_lora_weights="gaussian")
    inject_adapter_in_model(config, network, ADAPTER)
    for layer in adapted_layers(network).values() if dora else ():
        layer.lora_variant[ADAPTER] = CompilableDoRA(layer.lora_variant[ADAPTER])
    for parameter in network.parameters():
        if parameter.requires_grad:  # peft gives adapters their base's precision, in which small updates vanish.
            parameter.data = parameter.data.float()


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}


def merge_adapters(network: nn.Module) -> None:
    """Fold the adapters into the weights, and put the plain layers back."""
    for name, layer in adapted_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    network.__dict__.pop("peft_config", None)


def write_peft_adapter(network: Any, out: Path) -> None:
    """A folder for `PeftModel.from_pretrained`."""
    from peft import get_peft_model_state_dict

    tensors = {f"base_model.model.{name}": tensor for name, tensor in get_peft_model_state_dict(network).items()}
    with atomic_folder(out) as folder:
        save_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
        network.peft_config[ADAPTER].save_pretrained(folder)
