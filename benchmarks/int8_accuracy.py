"""What int8 products do to a LoRA on real weights: its gradient's direction, and its held-out loss after training.

python -m benchmarks.int8_accuracy <a folder of photographs> <the folder of Fashion-MNIST>
"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoTokenizer, Dinov2Model, T5ForConditionalGeneration

from lightning_diffusion.commands.console import configure_console
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.files.images import to_array
from lightning_diffusion.models import int8
from lightning_diffusion.models.adapters.lora import Adapter
from lightning_diffusion.models.frozen_base import FrozenBase

BLOCKS = ("Dinov2Layer", "T5Block", "Attention")
SENTENCES = {
    "The dog is sleeping on the red sofa.": "Der Hund schläft auf dem roten Sofa.",
    "A small boat lies in the harbour at dawn.": "Ein kleines Boot liegt im Morgengrauen im Hafen.",
    "She paints the mountains in winter.": "Sie malt die Berge im Winter.",
    "Two children are playing in the garden.": "Zwei Kinder spielen im Garten.",
}

Task = tuple[nn.Module, Callable[[], Tensor]]  # a network and its loss


def adapt(network: nn.Module, quantize: Any) -> list[nn.Parameter]:
    blocks = [part for part in network.modules() if type(part).__name__ in BLOCKS]
    layers = {layer for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
    Adapter(16, 16).add_to(network, [name for name, layer in network.named_modules() if layer in layers])
    (base := FrozenBase(network.eval(), blocks, quantize)).load()
    base.use_int8_products(True)
    return [weight for weight in network.parameters() if weight.requires_grad]


def photographs(folder: Path, side: int) -> Tensor:
    images = [ImageOps.fit(Image.open(path).convert("RGB"), (side, side)) for path in sorted(folder.rglob("*.jpg"))[:8]]
    return torch.stack([torch.from_numpy(to_array(image)) for image in images]) / 255


def classifier(name: str) -> tuple[nn.Module, nn.Linear, Callable[[Tensor, Tensor], Tensor]]:
    network: Any = Dinov2Model.from_pretrained(name)
    head = nn.Linear(network.config.hidden_size, 10)

    def loss(pixels: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(head(network((pixels - 0.45) / 0.226).pooler_output), labels)

    return network, head, loss


def dinov2(name: str, folder: Path) -> Task:
    (network, _, loss), pixels = classifier(name), photographs(folder, 224)
    return network, lambda: loss(pixels, torch.arange(len(pixels)))


def t5(name: str, folder: Path) -> Task:
    network, tokenizer = T5ForConditionalGeneration.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    prompts = [f"translate English to German: {sentence}" for sentence in SENTENCES]
    batch = tokenizer(prompts, text_target=list(SENTENCES.values()), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return network, lambda: network(**batch).loss


def ddpm(name: str, folder: Path) -> Task:
    network, clean = UNet2DModel.from_pretrained(name), photographs(folder, 32) * 2 - 1
    noise, times = torch.randn_like(clean), torch.linspace(50, 900, len(clean)).long()
    noisy = DDPMScheduler().add_noise(clean, noise, times)
    return network, lambda: functional.mse_loss(network(noisy, times).sample, noise)


TASKS = {
    "facebook/dinov2-small": dinov2,
    "facebook/dinov2-base": dinov2,
    "google/flan-t5-base": t5,
    "google/ddpm-cifar10-32": ddpm,
}


def gradient(name: str, folder: Path, quantize: str = "none", bf16: bool = False) -> Tensor:
    torch.manual_seed(0)
    network, loss = TASKS[name](name, folder)
    weights = adapt(network, quantize)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        value = loss()
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, weights)]).double()


def held_out_loss(folder: Path, quantize: str, seed: int) -> float:
    """Trains a LoRA and a head on DINOv2-small for 150 steps of 16 pictures, and tests it on 512 others."""
    data = open_dataset(folder).train
    torch.manual_seed(seed)
    network, head, loss = classifier("facebook/dinov2-small")
    optimizer = torch.optim.AdamW([*adapt(network, quantize), *head.parameters()], 5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)

    def loss_of(indices: list[int]) -> Tensor:
        pixels = torch.stack([torch.tensor(data.read(index)) for index in indices]) / 255
        enlarged = functional.interpolate(pixels, 56, mode="bilinear").expand(-1, 3, -1, -1)
        return loss(enlarged, torch.tensor(data.labels[indices]).long())

    for indices in torch.randint(512, len(data.labels), (150, 16)).tolist():
        optimizer.zero_grad()
        loss_of(indices).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return loss_of(list(range(512))).item()


def main(photos: Path, fashion: Path) -> None:
    configure_console()
    int8.LEAST_WIDTH = 0  # Some of these networks are narrower than those for which it pays.
    print("| Network | bf16 | `int8_weights` | `int8` |\n|---|---|---|---|")
    for name in TASKS:
        exact = gradient(name, photos)
        others = [gradient(name, photos, bf16=True), *(gradient(name, photos, q) for q in ("int8_weights", "int8"))]
        print(f"| {name} | {' | '.join(f'{torch.cosine_similarity(exact, one, 0):.4f}' for one in others)} |")
    for quantize in ("none", "int8"):
        losses = [round(held_out_loss(fashion, quantize, seed), 3) for seed in range(3)]
        print(f"Held-out loss with quantize={quantize}: {statistics.mean(losses):.3f}, from {losses}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
