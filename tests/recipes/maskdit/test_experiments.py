import pytest
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion import load_model
from tests.running import command, series


@pytest.mark.thorough
def test_the_fashion_experiments_stop_on_time_and_the_fast_ones_cost_no_more_to_sample(fashion_mnist, tmp_path):
    costs = []
    for name in ("maskdit_fashion", "maskdit_fashion_flow", "maskdit_fashion_fast"):
        words = [f"experiment={name}", f"data.root={fashion_mnist}", f"run_dir={tmp_path / name}", "log_every=1"]
        command("train", *words, "trainer.max_time=00:00:00:02")
        module = load_model(tmp_path / name)
        assert module.progress.step == max(series(tmp_path / name))
        with FlopCounterMode(display=False) as counter:
            assert module.pictures([0]).shape == (1, 1, 28, 28)
        costs.append(counter.get_total_flops())
    assert max(costs[1:]) <= costs[0]
