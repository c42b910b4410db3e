"""Every recipe's module under Lightning's own Trainer, callbacks and loaders."""

import csv
from pathlib import Path

import pytest
import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_diffusion import DiffusionData, DiffusionModule, MaskDiTData, MaskDiTModule, UserError, load_model
from lightning_diffusion.config.build import build
from lightning_diffusion.training.weights import stored_state, trainable_parameters
from tests.conformance.recipes import ALL, each
from tests.forks import forked
from tests.running import checkpoint, finish, free_port, series

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SIZE = {"width": 16, "depth": 1, "heads": 2, "decoder_width": 8, "decoder_depth": 1, "decoder_heads": 2}


def parts(user, **data_settings):
    config = checkpoint(user.finished)["config"]
    data = build({**config["data"], **data_settings}, DiffusionData, "data")
    torch.manual_seed(0)
    return build(config["model"], DiffusionModule, "model"), data


def trainer(*callbacks, **options):
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **{**QUIET, "num_sanity_val_steps": 0, **options})


def noting(seen, read=lambda trainer, batch: batch.plan.keys):
    return LambdaCallback(on_train_batch_start=lambda trainer, _, batch, index: seen.append(read(trainer, batch)))


@pytest.mark.slow
@each(ALL)
def test_epochs_end_and_lightnings_callbacks_and_loggers_see_the_losses(user, tmp_path):
    module, data = parts(user, batch_size=8)
    best = ModelCheckpoint(tmp_path, monitor="val/loss")
    stop = EarlyStopping("val/loss", min_delta=1e9, patience=1)
    options = {"logger": CSVLogger(tmp_path), "enable_checkpointing": True, "log_every_n_steps": 1}
    (fitting := trainer(best, stop, max_epochs=5, **options)).fit(module, datamodule=data)
    steps = data.steps_for(1, 8)
    assert (fitting.global_step, stop.stopped_epoch) == (2 * steps, 1)
    rows = list(csv.DictReader(Path(fitting.logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["train/loss"]] == list(range(2 * steps))
    (again,) = trainer().validate(load_model(best.best_model_path), datamodule=data, verbose=False)
    assert again["val/loss"] == pytest.approx(best.best_model_score.item(), rel=1e-6)


@pytest.mark.slow
@each(ALL)
def test_validate_agrees_with_the_command_and_further_fits_train_on_new_examples(user):
    run, (fresh, data), seen = user.finished_with("eval_every=4", "callbacks.previews=null"), parts(user), []
    module = type(fresh).load_from_checkpoint(run / "checkpoints" / "last.ckpt", weights_only=True)
    (scores,) = trainer().validate(module, datamodule=data, verbose=False)
    assert scores["val/loss"] == pytest.approx(series(run, "val/loss")[4], rel=1e-6)
    for _ in range(2):
        trainer(noting(seen), max_steps=2, limit_val_batches=0).fit(module, datamodule=data)
    assert len({key for keys in seen for key in keys}) == 16


@pytest.mark.slow
@each(ALL)
def test_a_users_optimizer_and_scheduler_rule_and_resume_exactly_within_an_epoch(user, tmp_path):
    def fitted(steps, resume=None, batch_size=1):
        (module, data), rates = parts(user, batch_size=batch_size), []

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(trainable_parameters(self).values(), lr=0.01, momentum=0.9)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        module.__class__ = type("Mine", (type(module),), {"configure_optimizers": configure_optimizers})
        note = noting(rates, lambda trainer, batch: trainer.optimizers[0].param_groups[0]["lr"])
        fitting = trainer(note, max_steps=steps, accumulate_grad_batches=2 // batch_size, limit_val_batches=0)
        fitting.fit(module, datamodule=data, ckpt_path=resume)
        return fitting, rates[:: 2 // batch_size], stored_state(module)

    _, rates, whole = fitted(3)
    assert rates == [0.01, 0.005, 0.0025]
    fitted(1)[0].save_checkpoint(path := tmp_path / "part.ckpt")
    _, rates, resumed = fitted(3, path)
    assert rates == [0.005, 0.0025]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.testing.assert_close(fitted(3, path, batch_size=2)[2], whole, rtol=0, atol=1e-5)


@pytest.mark.slow
@each(ALL)
def test_a_users_own_loader_gives_the_same_run_from_the_same_tensors(user):
    (module, data), batches = parts(user), []
    note = noting(batches, lambda trainer, batch: dict(batch.tensors))
    trainer(note, max_steps=2, limit_val_batches=0).fit(module, datamodule=data)
    theirs, loader = parts(user)[0], DataLoader(batches, batch_size=None)
    (fitting := trainer(max_epochs=1)).fit(theirs, loader, loader)
    torch.testing.assert_close(stored_state(theirs), stored_state(module), rtol=0, atol=0)
    assert fitting.callback_metrics["val/loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("step", [3, 4])
def test_a_resumed_run_keeps_its_epochs(photos, tmp_path, step, workers):
    def fit(seen, resume=None, **options):
        torch.manual_seed(0)
        note = noting(seen, lambda trainer, batch: (trainer.current_epoch, trainer.global_step, batch.plan.keys))
        note.on_validation_end = lambda trainer, _: seen.append(trainer.global_step)
        data = MaskDiTData(photos, batch_size=3, val_size=2, num_workers=workers)
        (fitting := trainer(note, max_epochs=3, **options)).fit(MaskDiTModule(3, 16, 3, **SIZE), data, ckpt_path=resume)
        return fitting

    whole, pieces = [], []
    assert fit(whole).global_step == 12
    fit(pieces, max_steps=step).save_checkpoint(tmp_path / "part.ckpt")
    fit(pieces, tmp_path / "part.ckpt")
    assert pieces == whole


def test_tuples_from_a_dataset_and_what_cannot_be_used(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")

    def loss(batches, seed=0):
        seed_everything(seed, verbose=False)
        (fitting := trainer(max_steps=1)).fit(MaskDiTModule(1, 8, 10, **SIZE), DataLoader(batches, batch_size=2))
        return fitting.callback_metrics["train/loss"]

    pairs = [(torch.full((1, 8, 8), 9, dtype=torch.uint8), 3)] * 2
    assert loss(pairs) == loss(pairs) != loss(pairs, 1)
    for batches, cause in (([(torch.full((1, 8, 8), 9.0), 3)], "from −1 to 1"), ([torch.ones(1, 8, 8)], "dictionary")):
        with pytest.raises(UserError, match=cause):
            loss(batches)
    with pytest.raises(UserError, match="overfit_batches"):
        trainer(overfit_batches=1).fit(MaskDiTModule(1, 8, 10, **SIZE), MaskDiTData())


def fit_on(devices, root):
    torch.manual_seed(0)
    module, data = MaskDiTModule(3, 16, 3, **SIZE), MaskDiTData(root, batch_size=4 // devices, val_size=5)
    (fitting := trainer(max_epochs=2, devices=devices, strategy="ddp" if devices > 1 else "auto")).fit(module, data)
    return fitting.global_step, fitting.callback_metrics["val/loss"].item(), module.model.mask_token.flatten().tolist()


@pytest.mark.slow
def test_two_processes_match_one(photos):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "NODE_RANK": "0", "WORLD_SIZE": "2"}
    with (
        forked(fit_on, 2, photos, LOCAL_RANK="0", **meeting) as first,
        forked(fit_on, 2, photos, LOCAL_RANK="1", **meeting) as second,
    ):
        steps, loss, weights = first.result()
        finish(second)
    wanted = fit_on(1, photos)
    assert (steps, loss, weights) == (wanted[0], pytest.approx(wanted[1], rel=1e-5), pytest.approx(wanted[2], abs=1e-5))
