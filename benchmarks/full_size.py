"""Any experiment at its full size with no download: `python -m benchmarks.full_size train ...`.

Pretrained networks get random weights, and `substitutes` writes a few files of the published data's shapes.
"""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from PIL import Image
from torch import Tensor, nn

from lightning_diffusion.commands.cli import main
from lightning_diffusion.commands.resolve import resolve
from lightning_diffusion.config.arguments import to_overrides
from lightning_diffusion.config.build import build
from lightning_diffusion.config.compose import compose
from lightning_diffusion.config.verbs import OPEN_KEYS
from lightning_diffusion.data.labelled.latent_lmdb import latent_writer
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.training.module import DiffusionModule
from lightning_diffusion.training.weights import stored_state


@cache
def _noise(count: int) -> Tensor:
    return 0.02 * torch.randn(count, generator=torch.Generator().manual_seed(0))


def with_random_weights(build_network: Callable[[], nn.Module]) -> nn.Module:
    """Matrices of one size share their memory until they are cast or moved, so billions of weights take seconds."""
    with init_empty_weights(include_buffers=False):
        network = build_network()
    for layer in network.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            is_gain = weight.squeeze().ndim == 1 and name in ("weight", "gamma")
            values = torch.ones(weight.shape) if is_gain else _noise(weight.numel()).view(weight.shape)
            setattr(layer, name, nn.Parameter(values))
    return network


def substitutes(experiment: str, folder: Path, coverage: float = 1.0) -> list[str]:
    """The words that train on files written to `folder`. An UltraTex asset covers `coverage` of its views."""
    config, root = (
        resolve(compose("train", to_overrides([f"experiment={experiment}"], OPEN_KEYS["train"]))).plain(),
        folder / "data",
    )
    root.mkdir(parents=True)
    if config["recipe"] == "maskdit":
        words = _labelled(root, **config["assumed"]["data"])
    elif config["recipe"] == "ddpm_finetune":
        words = _labelled(root, (3, 32, 32), 10)
    elif config["recipe"] == "osufusion":
        words = _songs(root, config)
    elif config["recipe"] == "ultratex":
        words = _assets(root, config["data"]["resolution"], coverage)
    else:
        words = _captioned(root, config)
    return [f"experiment={experiment}", f"data.root={root}", "required=[]", *words]


def _labelled(root: Path, shape: Sequence[int], classes: int, latents: bool = False) -> list[str]:
    random = np.random.default_rng(0)
    if latents:
        with latent_writer(root / "train", 16, shape) as writer:
            writer.append(random.normal(size=(16, *shape)), random.integers(classes, size=16).tolist())
        return []
    for label in range(classes):
        (root / str(label)).mkdir()
        Image.fromarray(random.integers(256, size=shape[1:], dtype=np.uint8)).save(root / str(label) / "0.png")
    return []


def _captioned(root: Path, config: Mapping[str, Any]) -> list[str]:
    for index in range(2):
        Image.new("RGB", (64, 64), (index, 128, 255)).save(root / f"{index}.png")
        (root / f"{index}.txt").write_text(f"digit {index}")
    assumed = config["assumed"]["data"]
    if "references" in assumed:
        return [f"data.reference_root={shutil.copytree(root, root.with_name('references'))}"]
    return [f"{'data' if key == 'resolution' else 'model'}.{key}={value}" for key, value in assumed.items()]


def _assets(root: Path, side: int, coverage: float) -> list[str]:
    from lightning_diffusion.recipes.ultratex.data.assets import FRONT_NAMES, NORMALS, REFERENCE_NAMES, view_names

    view = Image.new("RGBA", (side, side))
    view.paste((200, 100, 50, 255), (0, 0, side, round(side * coverage)))
    view.putpixel((0, 0), (0, 0, 0, 0))  # An opaque reference would be taken for a photograph with a background.
    view.save(first := root.parent / "view.webp", lossless=True, method=0)
    for name in [*view_names("albedo"), *view_names(NORMALS), *REFERENCE_NAMES, *FRONT_NAMES]:
        (path := root / "asset" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(first.read_bytes())
    (root / "foreground_ratios.json").write_text(f'{{"asset": {coverage}}}')
    return []


def _songs(root: Path, config: Mapping[str, Any]) -> list[str]:
    from lightning_diffusion.recipes.osufusion.audio import FRAME_MS
    from lightning_diffusion.recipes.osufusion.data.generated import write_generated_set
    from lightning_diffusion.recipes.osufusion.data.prepare import prepare_songs

    write_generated_set(0, root.parent / "songs" / "set", 2 + config["data"]["frames"] * FRAME_MS / 1000)
    prepare_songs(root.parent / "songs", root, 0)
    if not config["assumed"]["base"]:
        return []
    base = {**config, "model": {**config["model"], **config["assumed"]["base"], "adapter": "none", "pretrained": None}}
    with torch.device("meta"):
        weights = stored_state(build(base["model"], DiffusionModule, "model"))
    save_constant_checkpoint(root.parent / "base.ckpt", base, weights)
    return [f"model.pretrained={root.parent / 'base.ckpt'}"]


def save_constant_checkpoint(path: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """A small file with tensors of these shapes."""
    state = {name: torch.tensor(1e-4).expand(weight.shape) for name, weight in weights.items()}
    saved = {"format_version": 1, "config": config, "global_step": 0, "identity": {}, "optimizer_states": []}
    torch.save({**saved, "state_dict": state}, path)


def briefly(experiment: str) -> list[str]:
    """Words for the shortest run that reaches the experiment's peak: a step after the first, and previews."""
    config = resolve(compose("train", to_overrides([f"experiment={experiment}"], OPEN_KEYS["train"]))).plain()
    words = ["trainer.max_steps=2", "trainer.max_time=null", "trainer.max_epochs=null", "trainer.devices=1"]
    words += ["trainer.enable_checkpointing=false", "logger=none", "data.num_workers=0", "eval_every=2"]
    words.append("compile=false")  # `plan` traces eager kernels.
    words.append(f"data.batch_size={config['data']['batch_size']}")  # The default would shrink to the few examples.
    previews = config["callbacks"]["previews"]
    words.append(f"callbacks.previews.count={min(previews['count'], previews['batch_size'])}")
    # MaskDiT's sampler needs two steps, and the second of qwen21's reads a cache.
    steps = 2 if config["recipe"] == "maskdit" or config["model"].get("backbone") == "qwen21" else 1
    return [*words, *[f"sample.steps={steps}"] * ("Decoder" not in config["model"]["_target_"])]


if __name__ == "__main__":
    with without_weights(with_random_weights):
        main(words=sys.argv[1:])
