"""A LoRA's forward and backward pass, against a plain diffusers and peft loop. The weights are random.

A GPU runs the whole networks at 1,024 px. A CPU runs them at their full width, with fewer blocks and at 256 px.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.race import hardware, race, script, table
from benchmarks.turns import DEVICE, Clock
from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.models.adapters.lora import Adapter
from lightning_diffusion.models.frozen_base import FrozenBase
from lightning_diffusion.runtime.hardware import has_bf16, keep_freed_memory
from lightning_diffusion.training.acceleration import compile_blocks, recompute_activations

GPU = DEVICE.type == "cuda"
SIDE, TEXT_TOKENS, RANK = 1024 if GPU else 256, 512, 16

# A network, the blocks that are checkpointed, those that are quantised, and a forward pass on random inputs.
Parts = tuple[Any, list[nn.Module], list[nn.Module], Callable[[], Tensor]]


def klein() -> Parts:
    from diffusers import Flux2Transformer2DModel

    depth = {"num_layers": 5, "num_single_layers": 20} if GPU else {"num_layers": 1, "num_single_layers": 2}
    network = Flux2Transformer2DModel(num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False, **depth)
    tokens = (SIDE // 16) ** 2
    inputs = {
        "hidden_states": torch.randn(1, tokens, 128),
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 7680),
        "timestep": torch.rand(1),
        "img_ids": torch.rand(tokens, 4),
        "txt_ids": torch.rand(TEXT_TOKENS, 4),
    }
    blocks = [*network.transformer_blocks, *network.single_transformer_blocks]
    return network, blocks, blocks, lambda: network(**inputs).sample


def sdxl() -> Parts:
    from diffusers import UNet2DConditionModel

    from lightning_diffusion.models.families.stable_diffusion import StableDiffusion

    network = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10 if GPU else 2),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    shapes = (1, 4, SIDE // 8, SIDE // 8), (1,), (1, 77, 2048), (1, 1280), (1, 6)
    *inputs, pooled, sizes = (torch.randn(shape) for shape in shapes)
    added, family = {"text_embeds": pooled, "time_ids": sizes}, StableDiffusion("miniature-xl")
    blocks, quantized = list(family.blocks(network)), list(family.attention_blocks(network))
    return network, blocks, quantized, lambda: network(*inputs, added_cond_kwargs=added).sample


MODELS = {"klein": klein, "sdxl": sdxl}


def take_turns(loss: Callable[[], Tensor], weights: list[nn.Parameter], bf16: bool) -> None:
    def mixed_loss() -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            return loss()

    with suppress(OSError):  # Linux then forgets the peak of memory that building the network took.
        Path("/proc/self/clear_refs").write_text("5")
    if GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    optimizer, clock = torch.optim.AdamW(weights, lr=1e-4, fused=True), Clock()
    while True:
        optimizer.zero_grad()
        mixed_loss().backward()
        optimizer.step()
        clock.tick(mixed_loss)


def contend(
    model: str, bf16: bool, ours: bool = True, quantize: Any = "none", share: float = 1.0, compiled: bool = False
) -> None:
    """Adapts every linear layer of the attention blocks. `share` of the blocks are checkpointed."""
    from peft import LoraConfig

    configure_console()
    with DEVICE:
        network, blocks, quantized, forward = MODELS[model]()
    nn.Module.to(network, torch.bfloat16 if bf16 else torch.float32).requires_grad_(False).train()
    layers = {layer for block in quantized for layer in block.modules() if isinstance(layer, nn.Linear)}
    targets = [name for name, layer in network.named_modules() if layer in layers]
    del layers
    if ours:
        keep_freed_memory()
        Adapter(RANK, RANK).add_to(network, targets)
        (base := FrozenBase(network, quantized, quantize)).load()
        if GPU:  # Also where the rule would not choose them, so that the race can correct the rule.
            base.use_int8_products(True)
        recompute_activations(blocks, share)
        if compiled:
            compile_blocks(blocks, "inductor", fixed_shapes=True)
    else:
        network.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
        network.enable_gradient_checkpointing()
    weights = [weight for weight in network.to(DEVICE).parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()
    take_turns(lambda: forward().float().square().mean(), weights, bf16)


CONTENDERS: dict[str, dict[str, Any]] = {
    "diffusers and peft, checkpointed": {"ours": False},
    "ours, checkpointed": {},
    "ours, int8_weights, checkpointed": {"quantize": "int8_weights"},
    "ours, int8, checkpointed": {"quantize": "int8"},
    "ours, int8": {"quantize": "int8", "share": 0},
    "ours, int8, checkpointed, compiled": {"quantize": "int8", "compiled": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    baseline, *others = CONTENDERS
    parser.add_argument("--contenders", nargs="+", choices=others, default=others)
    options = parser.parse_args()
    print(hardware())
    for model in options.only:
        for bf16 in [True] if GPU else [False, True] if has_bf16("cpu") else [False]:
            for name in options.contenders:  # In pairs, since all of them would not fit in memory.
                pair = {one: script("lora_step", model=model, bf16=bf16, **CONTENDERS[one]) for one in (baseline, name)}
                results = race(pair, options.rounds, 3 if GPU else 1)
                print(f"\n{model} in {'bf16' if bf16 else 'fp32'}\n\n{table(results, None)}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        contend(**json.loads(sys.argv[1]))
    else:
        main()
