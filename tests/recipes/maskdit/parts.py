import torch

from lightning_diffusion import MaskDiTModule
from lightning_diffusion.data.stream import Batch, BatchPlan
from lightning_diffusion.diffusion.randomness import example_keys

SIZE = {"width": 16, "depth": 2, "heads": 2, "decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}

EVERYTHING = [
    *("model.objective=flow", "model.rms_norm=true", "model.swiglu=true", "model.rope=true", "model.qk_norm=true"),
    "model.mix_ffn=true",
    *("model.depth=3", "model.route_ratio=0.5", "optimizer=muon", "callbacks.posthoc_ema.every=2"),
]


def scrambled(**settings):
    torch.manual_seed(0)
    module = MaskDiTModule(4, 8, 10, **{**SIZE, **settings})
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def latent_batch(count=4):
    keys = example_keys(0, "test", torch.arange(count))
    tensors = {"moments": torch.randn(count, 8, 8, 8), "labels": torch.arange(count) % 10}
    return Batch(tensors, BatchPlan(list(range(count)), keys.tolist()), keys)
