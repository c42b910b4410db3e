"""Adapters as diffusers and kohya's scripts (and so ComfyUI) store them. The update is (alpha/rank)·B·A."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_diffusion.data.tensor_files import save_tensors
from lightning_diffusion.errors import UserError
from lightning_diffusion.recipes.sd_finetune import original_names
from lightning_diffusion.training.adapters import ADAPTER, adapted_layers

# Networks with adapters, by their name in a pipeline.
Networks = Mapping[str, nn.Module]


def diffusers_lora(networks: Networks) -> tuple[dict[str, Tensor], dict[str, object]]:
    """The scale goes into B and alpha is given as the rank, so a loader that ignores the metadata is right too."""
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, object] = {}
    for part, network in networks.items():
        layers = adapted_layers(network)
        for name, layer in layers.items():
            key = f"{part}.{name if part == 'unet' else original_names.clip_name(name)}"
            tensors[f"{key}.lora_A.weight"] = layer.lora_A[ADAPTER].weight
            tensors[f"{key}.lora_B.weight"] = layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]
            if layer.use_dora[ADAPTER]:
                # diffusers loads a UNet's adapter through peft and a text encoder's through transformers, which differ.
                tensors[f"{key}.lora_magnitude_vector{'' if part == 'unet' else '.weight'}"] = (
                    layer.lora_magnitude_vector[ADAPTER].weight
                )
        rank, targets = layer.r[ADAPTER], sorted(name.removeprefix("text_model.") for name in layers)
        settings = {"r": rank, "lora_alpha": rank, "target_modules": targets, "use_dora": layer.use_dora[ADAPTER]}
        metadata.update({f"{part}.{key}": value for key, value in settings.items()})
    return tensors, metadata


def write_diffusers_lora(networks: Networks, out: Path) -> None:
    tensors, metadata = diffusers_lora(networks)
    path = out if out.suffix == ".safetensors" else out / "pytorch_lora_weights.safetensors"
    save_tensors(path, tensors, {"format": "pt", "lora_adapter_metadata": json.dumps(metadata)})


def kohya_lora(networks: Networks, xl: bool) -> dict[str, Tensor]:
    prefixes = {"unet": "lora_unet", "text_encoder": "lora_te1" if xl else "lora_te", "text_encoder_2": "lora_te2"}
    tensors = {}
    for part, network in networks.items():
        for name, layer in adapted_layers(network).items():
            if layer.use_dora[ADAPTER]:
                raise UserError("Loaders disagree on DoRA in kohya's format. Use format=diffusers_lora or single_file.")
            if part != "unet":
                name = original_names.clip_name(name)
            elif xl:
                name = original_names.unet_module(name, network.config)
            key = f"{prefixes[part]}_{name.replace('.', '_')}"
            tensors[f"{key}.lora_down.weight"] = layer.lora_A[ADAPTER].weight
            tensors[f"{key}.lora_up.weight"] = layer.lora_B[ADAPTER].weight
            tensors[f"{key}.alpha"] = torch.tensor(float(layer.lora_alpha[ADAPTER]))
    return tensors


def write_kohya_lora(networks: Networks, xl: bool, rank: int, alpha: float, out: Path) -> None:
    metadata = {"ss_network_module": "networks.lora", "ss_network_dim": str(rank), "ss_network_alpha": str(alpha)}
    save_tensors(out, kohya_lora(networks, xl), {"format": "pt", **metadata})
