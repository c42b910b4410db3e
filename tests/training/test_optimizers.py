"""Any optimizer class trains, and resumes exactly."""

import pytest
import torch
from schedulefree import AdamWScheduleFree

from lightning_diffusion import load_model
from lightning_diffusion.training.weights import trainable_parameters
from tests.running import checkpoint, series, train

BARE = ["~optimizer.betas", "~optimizer.eps", "~optimizer.weight_decay"]
SCHEDULE_FREE = ["optimizer._target_=schedulefree.AdamWScheduleFree", "callbacks.ema=null"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["optimizer._target_=prodigyopt.Prodigy", "optimizer.lr=1", "+optimizer.d0=1e-4"],
        ["optimizer._target_=transformers.Adafactor", *BARE, "optimizer.lr=null", "schedule.warmup_steps=0"],
        ["optimizer._target_=torch.optim.LBFGS", *BARE, "optimizer.lr=0.1", "+optimizer.max_iter=3"],
        SCHEDULE_FREE,
        SCHEDULE_FREE[:1],
    ],
    ids=lambda words: words[0].rpartition(".")[2],
)
def test_a_run_in_two_evaluated_parts_is_the_same_bit_for_bit(words, tmp_path):
    whole = train(tmp_path / "whole", *words)
    parts = train(train(tmp_path / "parts", *words, "eval_every=2", "trainer.max_steps=3"), *words, "eval_every=2")
    assert series(parts) == series(whole) and list(series(whole)) == [1, 2, 3, 4, 5, 6]
    assert series(parts, "val/loss")[6] < series(parts, "val/loss")[2]
    for part in ("state_dict", "ema"):
        torch.testing.assert_close(checkpoint(parts)[part], checkpoint(whole)[part], rtol=0, atol=0)
    assert checkpoint(parts)["progress"] == {"step": 6, "updates": 6, "position": 48}


def test_a_schedule_free_run_is_sampled_at_its_optimizers_average(tmp_path):
    run = train(tmp_path, *SCHEDULE_FREE)
    live = load_model(run, "model")
    optimizer = AdamWScheduleFree(trainable_parameters(live).values())
    optimizer.load_state_dict(checkpoint(run)["optimizer_states"][0])
    assert not live.model.final_layer.linear.weight.equal(load_model(run).model.final_layer.linear.weight)
    optimizer.eval()
    torch.testing.assert_close(load_model(run).state_dict(), live.state_dict(), rtol=0, atol=0)
