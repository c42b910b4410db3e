"""Whether a text-to-image run uses its captions: its validation loss with the right ones, and with shuffled ones."""

import argparse
import statistics

import torch

from lightning_diffusion.config.build import build
from lightning_diffusion.data.stream import Batch, BatchPlan
from lightning_diffusion.diffusion.randomness import example_keys, shuffled
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from lightning_diffusion.recipes.text_to_image.module import TextToImageModule
from lightning_diffusion.training.stored_models import load_model


@torch.no_grad()
def caption_losses(checkpoint: str, draws: int) -> tuple[list[float], list[float]]:
    """Each held-out example's mean loss over `draws` noises, with its own caption and with other examples'."""
    module = load_model(checkpoint)
    assert isinstance(module, TextToImageModule)
    data = build(module.run.config.data, CaptionedData, "data")
    data.model_settings(module.hparams)
    data.encode_for(module, module.device)
    examples = data.splits[1]
    assert examples is not None, "the run holds no examples out"
    indices, right, wrong = list(examples.indices), [], []
    for place, index in enumerate(indices):
        keys = example_keys(0, f"caption use {place}", torch.arange(draws)).tolist()
        others = [other for other in indices if other != index]
        order = shuffled(0, f"others {place}", len(others)).tolist()
        own = examples.batch(BatchPlan([index] * draws, keys))
        lent = [examples.batch(BatchPlan([others[order[n % len(order)]]], [key])) for n, key in enumerate(keys)]
        names = [name for name in own.tensors if name in ("hidden", "pooled", "tokens", "token_mask")]
        text = {name: torch.cat([batch[name] for batch in lent]) for name in names}
        right.append(module.loss(own)["loss"].mean().item())
        wrong.append(module.loss(Batch({**own.tensors, **text}, own.plan, own.keys))["loss"].mean().item())
    return right, wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--draws", type=int, default=32)
    options = parser.parse_args()
    right, wrong = caption_losses(options.checkpoint, options.draws)
    gains = [b - a for a, b in zip(right, wrong, strict=True)]
    print(f"right {statistics.mean(right):.4f}, shuffled {statistics.mean(wrong):.4f}, on {len(gains)} examples")
    print(
        f"difference {statistics.mean(gains):.4f} ± {statistics.stdev(gains) / len(gains) ** 0.5:.4f} (standard error)"
    )


if __name__ == "__main__":
    main()
