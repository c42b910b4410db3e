import numpy as np
import pytest
import torch

from lightning_diffusion import MaskDiTData, MaskDiTModule
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.recipes.maskdit.block import attend
from lightning_diffusion.runtime import hardware
from lightning_diffusion.training.precision import precision_plugin, resumed_precision
from tests.running import (
    TINY,
    assert_same_run,
    assert_same_weights,
    checkpoint,
    command,
    on_two_ranks,
    planned,
    refusal,
    series,
    train,
)

WORDS = ["model.width=32", "model.decoder_width=16", "trainer.max_steps=40", "log_every=5", "eval_every=40"]
# Too large for fp16's gradients, so the first steps overflow while the scale halves.
OVERFLOWING = [
    "trainer.precision=16-mixed",
    "fp16_loss_scale=1e8",
    "schedule.warmup_steps=10",
    "trainer.gradient_clip_val=1",
]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fp32"), *WORDS)


def assert_tracks(run, full):
    assert series(run) != series(full)
    assert series(run) == pytest.approx(series(full), rel=0.03)
    assert series(run, "val/loss") == pytest.approx(series(full, "val/loss"), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "fp8"])
def test_losses_track_fp32_and_resume_is_exact(full, tmp_path, precision, capsys):
    words = [*WORDS, f"trainer.precision={precision}"]
    run = train(tmp_path / "whole", *words)
    assert ("emulated" in capsys.readouterr().err) == (precision == "fp8")
    assert series(full)[40] < 0.8 * series(full)[5]  # so there is something to track
    assert_tracks(run, full)

    saved = checkpoint(run)
    assert saved["state_dict"].keys() == checkpoint(full)["state_dict"].keys()
    assert saved["state_dict"]["model.mask_token"].dtype == (torch.bfloat16 if "true" in precision else torch.float32)
    assert {tensor.dtype for tensor in [*saved["ema"].values(), saved["state_dict"]["model.pos_embed"]]} == {
        torch.float32
    }
    train(tmp_path / "parts", *words, "trainer.max_steps=20", "eval_every=0")
    assert_same_run(train(tmp_path / "parts", *words), run)


def test_fp8_really_rounds_more_than_bf16_and_needs_layers_that_fit(tmp_path):
    x, condition, errors = torch.randn(2, 16, 128), torch.randn(2, 128), {}
    for precision in ("bf16-mixed", "fp8"):
        module, plugin = MaskDiTModule(1, 8, 10), precision_plugin(precision, "cpu")
        block = module.model.blocks[0]
        exact, modulation = block.mlp(x), type(block.adaLN_modulation[1])
        plugin.convert_module(module)
        with plugin.forward_context():
            errors[precision] = ((block.mlp(x) - exact).norm() / exact.norm()).item()
            assert block(x, condition).dtype == torch.float32
        assert type(block.adaLN_modulation[1]) is modulation
    assert 4 * errors["bf16-mixed"] < errors["fp8"] < 0.1
    assert "multiples of 16" in refusal(train, tmp_path, "trainer.precision=fp8", "model.width=24")


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "fp8"])
def test_noise_levels_and_losses_stay_in_fp32(precision):
    module, plugin = MaskDiTModule(1, 8, 10), precision_plugin(precision, "cpu")
    batch, times = MaskDiTData().splits[0].batch(BatchPlan([0, 1], [0, 1])), []
    module.model.register_forward_pre_hook(lambda _, inputs: times.append(inputs[1]))
    exact = module.loss(batch)
    plugin.convert_module(module)
    with plugin.forward_context():
        # A new network outputs zero, so only the arithmetic around it is compared.
        torch.testing.assert_close(module.loss(plugin.convert_input(batch)), exact, rtol=0, atol=0)
    torch.testing.assert_close(*times, rtol=0, atol=0)


def test_an_fp16_overflow_advances_neither_the_average_nor_the_schedule(trained, tmp_path):
    words = [*OVERFLOWING, f"init_from={trained}", "trainer.max_steps=16"]
    run = train(tmp_path / "whole", *words, "save_every=1", "keep_checkpoints=null")
    skipped = series(run, "train/skipped_steps")
    last_skipped = max(step for step, count in skipped.items() if count == step)
    assert 2 <= last_skipped < 14

    start, stuck, moved = checkpoint(trained), *(checkpoint(run, f"step-{last_skipped + n:08d}.ckpt") for n in (0, 1))
    for part in ("state_dict", "ema"):
        torch.testing.assert_close(stuck[part], start[part], rtol=0, atol=0)
        assert not torch.equal(moved[part]["model.mask_token"], start[part]["model.mask_token"])
    assert series(run, "train/lr")[last_skipped + 1] == pytest.approx(2e-3 / 10)
    assert moved["optimizer_states"][0]["state"][0]["step"] == moved["progress"]["updates"] == 1
    assert series(run, "train/grad_norm")[last_skipped + 1] < 10  # unscaled

    train(tmp_path / "parts", *words, "trainer.max_steps=2")
    assert_same_run(train(tmp_path / "parts", *words), run)


@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed", "fp8"])
def test_sampling_in_each_precision(full, tmp_path, precision):
    for name in ("32", precision):
        words = [f"out={tmp_path / name}", f"trainer.precision={name}", "seeds=0", "decode=false", "steps=8"]
        command("sample", f"checkpoint={full}", *words)
    difference = np.load(tmp_path / "32" / "000000.npy") - np.load(tmp_path / precision / "000000.npy")
    assert 0 < np.abs(difference).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed", "fp8"])
def test_every_precision_under_every_strategy(full, tmp_path, strategy, precision):
    words = [*WORDS, *(OVERFLOWING if precision == "16-mixed" else [f"trainer.precision={precision}"])]
    two = ["trainer.devices=2", f"trainer.strategy={strategy}", "data.batch_size=4"]
    on_two_ranks("train", *TINY, f"run_dir={tmp_path / 'two'}", *words, *two)
    if precision == "16-mixed":
        # Half the batch doubles each example's share of the gradient, as a doubled scale does.
        full = train(tmp_path / "one", *words, "fp16_loss_scale=2e8")
        assert series(tmp_path / "two", "train/skipped_steps")[40] > 0
        assert series(tmp_path / "two")[40] == pytest.approx(series(full)[40], rel=0.1)
    else:
        assert_tracks(tmp_path / "two", full)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("has_bf16", "words", "wanted"),
    [
        (True, "model.width=288 model.depth=7", "bf16-mixed"),
        (False, "model.width=288 model.depth=7", "32-true"),
        (True, "model.width=288 model.depth=2", "32-true"),
        (True, "model.width=128 model.depth=32", "32-true"),
    ],
)
def test_auto_on_a_cpu_goes_by_the_processor_and_the_size(tmp_path, monkeypatch, has_bf16, words, wanted):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: has_bf16)
    words = [*words.split(), "trainer.max_steps=1", "data.batch_size=1", "eval_every=0"]
    assert planned(tmp_path, *TINY, *words)["precision"] == wanted
    assert checkpoint(train(tmp_path / "run", *words))["precision"] == {"name": wanted, "device": "cpu"}


def test_a_resumed_run_keeps_its_precision_unless_told(tmp_path):
    train(tmp_path / "parts", "trainer.precision=bf16-mixed", "trainer.max_steps=2")
    assert_same_weights(train(tmp_path / "parts"), train(tmp_path / "whole", "trainer.precision=bf16-mixed"))
    train(tmp_path / "parts", "trainer.precision=32", "trainer.max_steps=8")
    assert checkpoint(tmp_path / "parts")["precision"]["name"] == "32-true"


def test_a_precision_is_not_kept_for_another_kind_of_device_or_made_up(monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: device == "cpu")
    assert resumed_precision("cpu", None) == "32-true"
    assert resumed_precision("cpu", {"name": "16-mixed", "device": "cuda"}) is None
    assert resumed_precision("cuda", {"name": "bf16-mixed", "device": "cuda"}) is None


def test_attention_in_bf16_on_a_cpu_agrees_with_the_fused_kernel():
    parts = torch.randn(3, 2, 2, 16, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, fused = attend(*parts.bfloat16()).float(), torch.nn.functional.scaled_dot_product_attention(*parts)
    torch.testing.assert_close(ours, fused, rtol=0.02, atol=0.03)
    gradients = [torch.autograd.grad(output.square().sum(), parts)[0] for output in (ours, fused)]
    assert torch.dist(*gradients) < 0.02 * gradients[1].norm()
