import pytest
import torch
from torch import nn

from lightning_diffusion import ImageModule, UserError, load_model
from lightning_diffusion.config.build import build
from tests.running import command, refusal, series

WORDS = ["recipe=maskdit", "trainer.accelerator=cpu", "trainer.max_steps=2", "log_every=1", "eval_every=0"]


class Scale(nn.Module):
    def __init__(self, channels, start: float = 0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.full((channels, 1, 1), start))

    def forward(self, x, time, labels):
        return self.gain * x


class Masking(Scale):
    def forward(self, x, time, labels, keep=None):
        assert keep.shape == (len(x), 8)
        return self.gain * x


class Holder(ImageModule):
    loss = generate = decode = picture_side = None

    def __init__(self, network: nn.Module | None = None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.model = network


def train(folder, network, *words):
    command("train", *WORDS, f"run_dir={folder}", f"model.network={{_target_:{network}}}", *words)
    return folder


@pytest.mark.parametrize("word", ["model.mask_ratio=0.5", "model.route_ratio=0.5", "model.repa_weight=0.5"])
def test_what_a_network_does_not_offer_is_refused(tmp_path, word):
    assert f"{word} needs a network whose forward takes" in refusal(train, tmp_path, f"{__name__}.Scale", word)


def test_a_network_that_takes_keep_is_masked(tmp_path):
    assert series(train(tmp_path, f"{__name__}.Masking"), "train/mask_ratio")[2] == 0.5


def test_its_arguments_are_checked_and_stored(tmp_path):
    assert "Did you mean start?" in refusal(train, tmp_path, f"{__name__}.Scale,strat:1")
    assert "is not a Module" in refusal(train, tmp_path, "pathlib.Path")
    module = load_model(train(tmp_path, f"{__name__}.Scale,start:3", "optimizer.lr=0", "model.objective=flow"))
    assert module.model.gain.item() == 3


@pytest.mark.parametrize("other", ["Scale,start:3", "Masking"])
def test_a_run_cannot_resume_with_another_network(tmp_path, other):
    words = ["model.mask_ratio=0", "allow_changes=[model.network._target_,model.network.start]"]
    assert "Cannot resume" in refusal(train, train(tmp_path, f"{__name__}.Scale"), f"{__name__}.{other}", *words)


def test_any_module_can_take_a_nested_target_of_its_annotated_class():
    nested = {"_target_": f"{__name__}.Scale", "channels": 2}
    module = build({"_target_": f"{__name__}.Holder", "network": nested}, ImageModule, "model")
    assert module.model.gain.shape == (2, 1, 1) and module.run.config_of(module).model.network == nested
    with pytest.raises(UserError, match="is not a Module"):
        build({"_target_": f"{__name__}.Holder", "network": {"_target_": "pathlib.Path"}}, ImageModule, "model")
