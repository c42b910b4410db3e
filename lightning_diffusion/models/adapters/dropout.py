"""LoRA dropout, which switches off some of each adapter's rank components for one optimizer step.

The masks depend only on the seed and the step. torch's own dropout would differ after resuming, and between devices.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.models.adapters.lora import ADAPTER, adapted_layers


class RankDropout:
    """Drops each output of the LoRAs' A matrices in `network` with this `probability`, while they are training."""

    def __init__(self, network: nn.Module, probability: float) -> None:
        self.probability = probability
        self._layers = [layer.lora_A[ADAPTER] for layer in adapted_layers(network).values()]
        for layer in self._layers:
            rank, _, *kernel = layer.weight.shape
            layer.register_buffer("kept", torch.ones(rank, *[1] * len(kernel)), persistent=False)
            layer.register_forward_hook(_masked)

    def draw(self, seed: int, step: int) -> None:
        """Sets the masks of an optimizer step. What is kept is scaled up, so that the mean stays the same."""
        masks = [layer.kept for layer in self._layers]
        random = ExampleRandom(example_keys(seed, "adapter dropout", torch.arange(step, step + 1)))
        kept = (random.uniform("kept", len(masks), len(masks[0]))[0] >= self.probability) / (1 - self.probability)
        rows = kept.to(masks[0].device, non_blocking=masks[0].is_cuda)
        torch._foreach_copy_(masks, [row.view_as(mask) for row, mask in zip(rows, masks, strict=True)])


def _masked(layer: Any, inputs: object, output: Tensor) -> Tensor:
    return output * layer.kept.to(output.dtype) if layer.training else output
