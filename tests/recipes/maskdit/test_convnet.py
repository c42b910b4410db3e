import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion.recipes.maskdit import ConvNet
from tests.running import command, refusal, run_model_card, series

NETWORK = "model.network={_target_:lightning_diffusion.recipes.maskdit.ConvNet,widths:[8,16],depths:[1,1]}"
WORDS = ["train", "recipe=maskdit", NETWORK, "model.objective=flow", "trainer.accelerator=cpu", "eval_every=0"]


def test_every_weight_and_input_counts_and_examples_do_not_mix():
    torch.manual_seed(0)
    network = ConvNet(3, 16, 4, widths=(4, 8, 12), depths=(1, 2, 1), early=True)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x, time, labels = torch.randn(3, 3, 16, 16), torch.rand(3), torch.tensor([-1, 0, 3])
    both = network(x, time, labels, early=True)
    assert both.shape == (2, 3, 3, 16, 16)
    torch.testing.assert_close(network(x[1:2], time[1:2], labels[1:2]), both[0, 1:2])
    assert (network(x, time.roll(1), labels) != both[0]).any() and (network(x, time, labels.roll(1)) != both[0]).any()
    both.square().sum().backward()
    assert all(parameter.grad.any() for parameter in network.parameters())


@pytest.mark.slow
def test_it_learns_guides_itself_and_exports_to_diffusers(tmp_path):
    run, sampler = tmp_path / "run", ["sample.solver=euler", "sample.steps=5", "sample.internal_guidance=1.5"]
    quick = ["optimizer=muon", "optimizer.lr=1e-2", "schedule.warmup_steps=0", "trainer.max_steps=60", "log_every=20"]
    command(*WORDS, f"run_dir={run}", "model.internal_weight=0.5", "data.batch_size=16", *quick, *sampler)
    for term in ("dsm", "internal"):
        assert series(run, f"train/{term}")[60] < 0.9 * series(run, f"train/{term}")[20]
    command("sample", f"checkpoint={run}", "seeds=0", "class_idx=0", f"out={tmp_path}")
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'out'}")
    run_model_card(tmp_path / "out")
    theirs = np.asarray(Image.open(tmp_path / "out" / "sample.png"), int)
    np.testing.assert_allclose(theirs, Image.open(tmp_path / "000000.png"), atol=1)


@pytest.mark.parametrize(
    ("word", "message"), [("model.network.depths=[1]", "as many widths"), ("data.resolution=10", "does not divide")]
)
def test_sizes_that_cannot_work_are_refused(tmp_path, word, message):
    assert message in refusal(command, *WORDS, f"run_dir={tmp_path}", word)


def test_the_transformers_sizes_are_refused(tmp_path):
    assert "cannot shape model.network" in refusal(command, *WORDS, f"run_dir={tmp_path}", "model.width=64")
