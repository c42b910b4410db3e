"""What a Lightning user adds to a recipe's module."""

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_diffusion import MaskDiTData, MaskDiTModule, load_model
from tests.conformance.test_plain_trainer import SIZE, noting, trainer
from tests.running import TINY, assert_same_run, checkpoint, on_two_ranks, refusal, series, train

MINE = f"model._target_={__name__}.Mine"


class Mine(MaskDiTModule):
    def __init__(self, **settings):
        super().__init__(**settings)

    def loss(self, batch):
        self.log("mine" if self.training else "theirs", self.global_step + 1.0)
        return super().loss(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1 / 64)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class OnRankZero(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if trainer.is_global_zero:
            module.log("mine", float(abs(index - 2)), rank_zero_only=True)


def test_its_logs_and_epoch_scheduler_on_the_command_line(photos, tmp_path):
    words = [MINE, f"data.root={photos}", "data.val_size=2", "data.batch_size=5", "eval_every=2"]
    assert "Leave out schedule.*" in refusal(train, tmp_path / "whole", *words)
    words.append("schedule.warmup_steps=0")
    whole = train(tmp_path / "whole", *words)
    assert series(whole, "mine") == {step: step for step in range(1, 7)}
    assert series(whole, "theirs") == {2: 3, 4: 5, 6: 7}
    assert [64 * rate for rate in series(whole, "train/lr").values()] == [1, 1, 0.5, 0.5, 0.25, 0.25]
    assert_same_run(train(train(tmp_path / "parts", *words, "trainer.max_steps=2"), *words), whole)


def test_inherited_keys_are_still_checked(tmp_path):
    assert "model.objective=EDM is not valid" in refusal(train, tmp_path, MINE, "model.objective=EDM")
    assert "Unknown key model.widht" in refusal(train, tmp_path, MINE, "+model.widht=8")


def test_a_callback_watches_the_training_loss_of_its_own_step(tmp_path):
    saver = "+callbacks.top={_target_:lightning.pytorch.callbacks.ModelCheckpoint,monitor:train/loss}"
    run = train(tmp_path, saver, "log_every=2", "eval_every=2")
    (state,) = checkpoint(run)["callbacks"].values()
    assert state["best_model_score"].item() == pytest.approx(min(series(run).values()))


@pytest.mark.slow
def test_the_best_by_a_value_that_one_rank_logs(tmp_path):
    words = [f"+callbacks.mine={{_target_:{__name__}.OnRankZero}}", "monitor=mine", "keep_best=1", "trainer.devices=2"]
    on_two_ranks("train", *TINY, f"run_dir={tmp_path}", *words)
    assert load_model(tmp_path / "best").progress.step == 3


class Counting:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.zeros(1, 1, 8, 8, dtype=torch.uint8), torch.tensor([self.position])

    def __len__(self):
        return 9

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_stateful_loader_resumes(tmp_path):
    seen = []
    for steps, resume in ((2, None), (4, tmp_path / "part.ckpt")):
        fitting = trainer(noting(seen, lambda _, batch: batch[1].item()), max_steps=steps)
        fitting.fit(MaskDiTModule(1, 8, 10, **SIZE), Counting(), ckpt_path=resume)
        fitting.save_checkpoint(tmp_path / "part.ckpt")
    assert seen == [1, 2, 3, 4]


def test_a_checkpoint_of_weights_alone_opens_and_validates_when_compiled(tmp_path):
    saver, data = ModelCheckpoint(tmp_path, monitor="val/loss", save_weights_only=True), MaskDiTData(batch_size=900)
    trainer(saver, max_epochs=1, enable_checkpointing=True).fit(MaskDiTModule(1, 8, 10, **SIZE), data)
    compiled = torch.compile(load_model(saver.best_model_path), backend="eager")
    (scores,) = trainer().validate(compiled, data, verbose=False)
    assert scores["val/loss"] == pytest.approx(saver.best_model_score.item())
