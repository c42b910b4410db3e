import pytest
import torch
from torch import nn

from lightning_diffusion import MaskDiTModule, OsuFusionModule
from lightning_diffusion.training.muon import Muon, orthogonalize
from lightning_diffusion.training.optimization import parameter_groups
from lightning_diffusion.training.weights import trainable_parameters
from tests.running import QUICK, assert_same_run, checkpoint, command, refusal, series, train


@pytest.mark.parametrize(("rows", "columns", "rank"), [(16, 16, 16), (16, 96, 16), (96, 16, 16), (128, 768, 4)])
@pytest.mark.parametrize("steps", [1, 5, 12])
def test_the_iteration_is_its_polynomial_on_the_singular_values(rows, columns, rank, steps):
    torch.manual_seed(0)
    matrices = torch.randn(2, rows, rank) * torch.logspace(0, -2, rank) @ torch.randn(2, rank, columns)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    # Only within the rank: beyond it, what is amplified is rounding.
    found = left[..., :rank].mT @ orthogonalize(matrices, steps).double() @ right[:, :rank].mT
    torch.testing.assert_close(found, values[:, :rank].diag_embed(), atol=0.02, rtol=0)
    assert not orthogonalize(torch.zeros(1, rows, columns), steps).any()


def test_updates_are_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((24, 8), (24, 8), (8, 8), (6, 4, 3), (5,), (7, 3))]
    ours = [nn.Parameter(tensor.clone()) for tensor in start]
    theirs = [nn.Parameter(tensor.flatten(min(1, tensor.ndim - 1)).clone()) for tensor in start]
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": ours[:4], "hidden": True}, {"params": ours[4:]}], **settings),
        torch.optim.Muon(theirs[:4], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[4:], **settings),
    ]
    for _ in range(6):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.view_as(other).clone()
        for optimizer in optimizers:
            optimizer.step()
    for index, (before, mine, other) in enumerate(zip(start, ours, theirs, strict=True)):
        error = (mine - other.view_as(mine)).norm() / (mine - before).norm()
        assert error < (0.03 if index < 4 else 1e-4)  # torch's iteration is in bf16.


def hidden_names(module):
    rest, hidden = parameter_groups(Muon, trainable_parameters(module).values(), module.blocks())
    assert len(rest["params"]) + len(hidden["params"]) == len(trainable_parameters(module))
    return {name for name, weight in trainable_parameters(module).items() if any(weight is p for p in hidden["params"])}


def test_embeddings_the_output_layer_biases_and_gains_stay_on_adamw():
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2", "adaLN_modulation.1")
    assert hidden_names(MaskDiTModule(1, 8, 10, depth=1, decoder_depth=1, qk_norm=True)) == {
        f"model.{stack}.0.{layer}.weight" for stack in ("blocks", "decoder_blocks") for layer in layers
    }
    names = hidden_names(OsuFusionModule())
    assert "model.down.0.layers.0.conv1.weight" in names
    assert not [name for name in names if "stem" in name or "norm" in name or "output" in name]


@pytest.mark.parametrize(
    "precision", ["32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bf16-true", "16-mixed"))]
)
def test_resume_is_exact(tmp_path, precision):
    words = ["optimizer=muon", f"trainer.precision={precision}", "fp16_loss_scale=256", "trainer.gradient_clip_val=1"]
    train(tmp_path / "parts", *words, "trainer.max_steps=3")
    assert_same_run(train(tmp_path / "parts", *words), train(tmp_path / "whole", *words))
    states = checkpoint(tmp_path / "whole")["optimizer_states"][0]["state"].values()
    assert sum(list(state) == ["momentum_buffer"] for state in states) == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "recipe=latent_unet",
        "recipe=sd_finetune model.adapter=lora",
        "recipe=ultratex data.cache_latents=false data.root={assets} data.resolution=32",
        "recipe=osufusion data.root={maps}",
    ],
)
def test_it_trains_the_other_recipes(assets, maps, tmp_path, words):
    words = words.format(assets=assets, maps=maps)
    words = [*words.split(), *QUICK, "optimizer=muon", "trainer.max_steps=12", "schedule.shape=constant"]
    for name, rate in (("still", 0), ("moving", 3e-3)):
        command("train", *words, f"optimizer.lr={rate}", f"run_dir={tmp_path / name}")
    assert series(tmp_path / "moving")[12] < series(tmp_path / "still")[12]
    states = checkpoint(tmp_path / "moving")["optimizer_states"][0]["state"].values()
    assert any(state["momentum_buffer"].any() for state in states if "momentum_buffer" in state)


def test_mistakes(tmp_path):
    assert "optimizer=muon" in refusal(train, tmp_path, "optimizer._target_=torch.optim.Muon")
    assert "optimizer.momentum=1" in refusal(train, tmp_path, "optimizer=muon", "optimizer.momentum=1")
