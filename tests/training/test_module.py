import math

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer

from lightning_diffusion import EMA, MaskDiTData, MaskDiTModule, UserError, load_model
from lightning_diffusion.config.schema import Schedule
from lightning_diffusion.data.labelled.latent_lmdb import latent_writer
from lightning_diffusion.training.weights import trainable_parameters
from tests.running import checkpoint, metrics, refusal, series, train

SIZE = {"width": 16, "depth": 1, "heads": 2, "decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}


def fit(module, steps, *callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_steps=steps, callbacks=list(callbacks), **quiet, **options)
    trainer.fit(module, datamodule=MaskDiTData(batch_size=4))
    return trainer


class History(Callback):
    def __init__(self):
        self.weights = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.weights.append(module.model.final_layer.linear.weight.detach().double())


@pytest.mark.parametrize("warmup", [False, True])
def test_the_average_follows_its_recurrence_once_per_step(warmup):
    module, ema, history = MaskDiTModule(1, 8, 10, **SIZE), EMA(0.3, warmup), History()
    fit(module, 5, ema, history, accumulate_grad_batches=2)
    wanted = history.weights[0]
    for n, weight in enumerate([*history.weights[1:], module.model.final_layer.linear.weight.detach()], 1):
        decay = min(0.3, (1 + n) / (10 + n)) if warmup else 0.3
        wanted = decay * wanted + (1 - decay) * weight
    assert wanted.abs().max() > 1e-4
    torch.testing.assert_close(ema.average["model.final_layer.linear.weight"], wanted.float(), rtol=1e-5, atol=1e-10)


def test_live_weights_come_back_after_an_error():
    module, ema = MaskDiTModule(1, 8, 10, **SIZE), EMA()
    fit(module, 2, ema)
    live = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(ZeroDivisionError), ema.applied():
        torch.testing.assert_close(trainable_parameters(module), ema.average, rtol=0, atol=0)
        raise ZeroDivisionError
    torch.testing.assert_close(module.state_dict(), live, rtol=0, atol=0)


def test_frozen_weights_stay_out_of_checkpoints_and_the_average(tmp_path):
    module = MaskDiTModule(1, 8, 10, **SIZE)
    module.model.blocks.requires_grad_(False)
    fit(module, 1, EMA()).save_checkpoint(tmp_path / "model.ckpt")
    saved = torch.load(tmp_path / "model.ckpt", weights_only=True)
    assert "model.decoder_blocks.0.attn.qkv.weight" in saved["ema"]
    assert not [name for name in [*saved["state_dict"], *saved["ema"]] if name.startswith("model.blocks.")]
    with pytest.raises(UserError, match=r"model\.blocks\.0\.attn\.qkv\.weight is missing"):
        load_model(tmp_path / "model.ckpt")


def test_lightnings_own_loader_opens_a_checkpoint(trained):
    module = MaskDiTModule.load_from_checkpoint(trained / "checkpoints" / "last.ckpt", weights_only=True)
    torch.testing.assert_close(module.cpu().state_dict(), checkpoint(trained)["state_dict"])


def test_schedules_match_transformers():
    from transformers import get_scheduler

    for shape in ("linear", "cosine"):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        theirs = get_scheduler(shape, optimizer, num_warmup_steps=10, num_training_steps=50).lr_lambdas[0]
        ours = Schedule(shape=shape, warmup_steps=10)
        # Our warm-up runs one step ahead, so that the first step learns.
        assert [ours.factor(n, 50) for n in range(10)] == pytest.approx([theirs(n + 1) for n in range(10)])
        assert [ours.factor(n, 50) for n in range(10, 51)] == pytest.approx([theirs(n) for n in range(10, 51)])
    assert Schedule(shape="cosine", total_steps=10, final_factor=0.1).factor(99, 1000) == pytest.approx(0.1)


def test_the_optimizer_rate_and_clipping_come_from_configuration(tmp_path):
    words = ["optimizer=sgd", "optimizer.lr=2", "optimizer.momentum=0", "trainer.gradient_clip_val=0.01"]
    run = train(tmp_path, *words, "schedule.warmup_steps=4", "save_every=1", "trainer.max_steps=3")
    assert series(run, "train/lr") == {1: 0.5, 2: 1.0, 3: 1.5}
    assert series(run, "train/grad_norm")[3] > 0.01
    before, after = (checkpoint(run, f"step-0000000{step}.ckpt")["state_dict"] for step in (2, 3))
    moved = math.sqrt(sum((after[name] - before[name]).square().sum() for name in before))
    assert moved == pytest.approx(1.5 * 0.01, rel=1e-3)


def test_adamw_is_fused(trained):
    assert checkpoint(trained)["optimizer_states"][0]["param_groups"][0]["fused"]


def test_a_non_finite_loss_names_its_example_and_spares_the_checkpoints(tmp_path):
    moments = np.random.default_rng(0).normal(size=(200, 8, 4, 4))
    moments[123, 0] = np.nan
    with latent_writer(tmp_path / "data" / "train", 200, (8, 4, 4)) as writer:
        writer.append(moments, [0] * 200)
    words = [f"data.root={tmp_path / 'data'}", "data.val_size=0", "trainer.max_steps=30", "save_every=2", "log_every=7"]
    message = refusal(train, tmp_path / "run", *words)
    assert "Non-finite loss" in message
    assert message.count("record z-") == message.count("record z-123\n") == 1
    saved = checkpoint(tmp_path / "run")
    assert any(f"at step {saved['global_step'] + ahead}," in message for ahead in (1, 2))
    assert all(tensor.isfinite().all() for part in ("state_dict", "ema") for tensor in saved[part].values())


def test_a_non_finite_gradient_stops_the_run():
    module = MaskDiTModule(1, 8, 10, **SIZE)
    module.model.mask_token.register_hook(lambda grad: grad + math.inf if module.progress.step == 2 else grad)
    with pytest.raises(UserError, match=r"(?s)Non-finite gradient at step 3.*built-in digits image \d+"):
        fit(module, 1000)
    assert module.progress.step <= 50


def test_weights_that_overflow_are_not_saved(tmp_path):
    assert "Non-finite weights" in refusal(train, tmp_path, "optimizer.lr=1e45", "save_every=1")
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_logged_loss_is_the_mean_since_the_line_before(tmp_path):
    each = series(train(tmp_path / "each", "trainer.max_steps=7"))
    means = series(train(tmp_path / "means", "trainer.max_steps=7", "log_every=3"))
    assert means == pytest.approx(
        {3: sum(each[s] for s in (1, 2, 3)) / 3, 6: sum(each[s] for s in (4, 5, 6)) / 3, 7: each[7]}
    )


def test_epochs_and_time_limits(tmp_path):
    assert checkpoint(train(tmp_path / "epochs", "trainer.max_epochs=1", "data.batch_size=600"))["global_step"] == 3
    words = ["trainer.max_time={seconds:1}", "trainer.max_steps=-1", "eval_every=100000"]
    timed = train(tmp_path / "timed", *words, "trainer.accumulate_grad_batches=2")
    lines, step = metrics(timed), checkpoint(timed)["global_step"]
    assert [line["step"] for line in lines] == list(range(1, step + 1))
    assert {"train/loss", "val/loss"} <= lines[-1].keys()


@pytest.mark.slow
def test_without_a_last_step_the_rate_falls_with_the_clock(tmp_path):
    assert Schedule(shape="cosine", final_factor=0.2).factor(7, -1, time_spent=0.5) == pytest.approx(0.6)
    words = ["schedule.shape=linear", "schedule.final_factor=0.5", "schedule.warmup_steps=0", "optimizer.lr=1e-3"]
    words += ["trainer.max_steps=-1", "eval_every=0"]
    with pytest.raises(SystemExit, match="without a length"):
        train(tmp_path / "endless", *words)
    run = train(tmp_path / "timed", *words, "trainer.max_time={seconds:2}")
    rates = list(series(run, "train/lr").values())
    assert rates == sorted(rates, reverse=True)
    assert 5e-4 <= rates[-1] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "true"])
def test_compilation_changes_neither_losses_nor_names(tmp_path, backend):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    compiled = train(
        tmp_path / "compiled", f"compile={backend}", "activation_checkpointing=true", "model.depth=3", "eval_every=3"
    )
    assert counters["stats"]["unique_graphs"] == 2  # the encoder's blocks, and the decoder's
    assert not counters["graph_break"]
    eager = train(tmp_path / "eager", "model.depth=3")
    assert series(compiled) == pytest.approx(series(eager), rel=1e-4)
    assert checkpoint(compiled)["state_dict"].keys() == checkpoint(eager)["state_dict"].keys()
