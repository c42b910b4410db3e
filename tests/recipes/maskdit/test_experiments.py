import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion import load_model
from tests.running import command, series


@pytest.mark.thorough
def test_the_fashion_experiments_stop_on_time_and_the_fast_one_costs_no_more_to_sample(fashion_mnist, tmp_path):
    modules, costs = [], []
    for name in ("maskdit_fashion", "maskdit_fashion_flow", "maskdit_fashion_fast"):
        words = [f"experiment={name}", f"data.root={fashion_mnist}", f"run_dir={tmp_path / name}", "log_every=1"]
        command("train", *words, "trainer.max_time=00:00:00:02")
        modules.append(module := load_model(tmp_path / name))
        assert module.progress.step == max(series(tmp_path / name))
        with FlopCounterMode(display=False) as counter:
            assert module.pictures([0]).shape == (1, 1, 28, 28)
        costs.append(counter.get_total_flops())
    assert {(m.shape.width, m.shape.depth, m.shape.heads) for m in modules[:2]} == {(128, 6, 4)}
    sizes = [sum(map(torch.numel, module.model.blocks.parameters())) for module in modules]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.03)
    assert costs[2] <= costs[1] <= costs[0]
