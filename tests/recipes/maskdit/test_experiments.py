import pytest
import torch
import yaml
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion import load_model
from tests.running import assert_same_weights, checkpoint, command, series


@pytest.mark.slow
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


def test_runs_and_commands_of_the_former_fast_experiment_still_get_its_transformer(tmp_path, capsys):
    def train(name, folder, steps, *words):
        quick = ["data.root=null", "data.resolution=28", "data.batch_size=2", "schedule.total_steps=4"]
        command(
            "train", f"experiment={name}", f"run_dir={tmp_path / folder}", f"trainer.max_steps={steps}", *quick, *words
        )
        return checkpoint(tmp_path / folder)["config"]["model"]

    train("maskdit_fashion_flow", "straight", 2)
    train("maskdit_fashion_flow", "resumed", 1)
    train("maskdit_fashion_fast", "resumed", 2)
    assert "Using the former maskdit_fashion_fast" in capsys.readouterr().err
    assert_same_weights(tmp_path / "straight", tmp_path / "resumed")
    assert train("maskdit_fashion_fast", "keys", 1, "model.depth=1")["patch"] == 7
    assert train("maskdit_fashion_fast", "started", 1, f"init_from={tmp_path / 'straight'}")["patch"] == 7
    command("export", f"checkpoint={tmp_path / 'straight'}", f"out={tmp_path / 'a.safetensors'}")
    assert train("maskdit_fashion_fast", "exported", 1, f"init_from={tmp_path / 'a.safetensors'}")["patch"] == 7
    assert train("maskdit_fashion_fast", "small", 1, "data.resolution=14")["patch"] == 7
    for steps in (1, 2):
        assert train("maskdit_fashion_fast", "new", steps)["network"]["widths"] == [32, 64]
    assert train(
        "maskdit_fashion_fast",
        "newer",
        1,
        f"init_from={tmp_path / 'new'}",
        "model.mask_ratio=0",
        "model.network.patch=2",
    )["network"]


def test_an_experiment_that_builds_on_the_former_fast_one_keeps_its_transformer(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    for setting, patch in (("model: {width: 64}", 7), ("seed: 1", None)):
        text = f"# @package _global_\ndefaults: [maskdit_fashion_fast]\n{setting}\n"
        (tmp_path / "experiment" / "mine.yaml").write_text(text)
        command("train", "--config-dir", tmp_path, "experiment=mine", f"run_dir={tmp_path / 'run'}", "--cfg")
        model = yaml.safe_load(capsys.readouterr().out)["model"]
        assert (model["patch"], bool(model["network"])) == (patch, not patch)
