"""A subclass whose loss takes its targets from the EMA."""

import pytest
import torch

from lightning_diffusion import MaskDiTModule
from tests.running import TINY, command, on_two_ranks, refusal, series


class Bootstrapped(MaskDiTModule):
    def loss(self, batch):
        clean, labels = self.clean_and_labels(batch)
        time = batch.random.uniform("time")
        with self.ema_weights():
            target = self.model(clean, time, labels).float()
        output = self.model(clean, time, labels).float()
        terms = {"loss": (output - clean).square(), "target": target.abs(), "output": output.abs()}
        return {name: term.mean((1, 2, 3)) for name, term in terms.items()}


WORDS = ["train", *TINY, f"model._target_={__name__}.Bootstrapped", "model.mask_ratio=0", "optimizer.eps=1e-4"]


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_targets_come_from_the_average_and_the_weights_still_learn(tmp_path, precision):
    standing = ["callbacks.ema.decay=1", "callbacks.ema.warmup=false"]  # It keeps the initial output, which is zero.
    command(*WORDS, *standing, f"trainer.precision={precision}", f"run_dir={tmp_path}")
    assert not any(series(tmp_path, "train/target").values()) and series(tmp_path, "train/output")[6] > 0


@pytest.mark.slow
def test_targets_are_the_same_under_fsdp_and_need_an_average(tmp_path):
    command(*WORDS, f"run_dir={tmp_path / 'one'}")
    on_two_ranks(
        *WORDS, "trainer.devices=2", "trainer.strategy=fsdp", "data.batch_size=4", f"run_dir={tmp_path / 'two'}"
    )
    one, two = (torch.tensor(list(series(tmp_path / name, "train/target").values())) for name in ("one", "two"))
    assert one[-1] > 0 and torch.allclose(one, two, rtol=1e-3)
    assert "callbacks.ema" in refusal(command, *WORDS, "callbacks.ema=null", f"run_dir={tmp_path / 'none'}")
