from operator import attrgetter

import pytest
from lightning import Trainer

LOOP = "fit_loop.epoch_loop"


@pytest.mark.parametrize(
    "name",
    [
        *("callbacks", "datamodule", "_results", "_signal_connector.register_signal_handlers"),
        *("_logger_connector.log_metrics", "_logger_connector._first_loop_iter"),
        *("fit_loop.setup_data", "fit_loop.max_batches", "fit_loop.run", "fit_loop.epoch_progress.current.processed"),
        *(f"{LOOP}.{name}" for name in ("max_steps", "restarting", "val_loop.run", "_batches_that_stepped")),
        *(f"{LOOP}.{name}" for name in ("_broadcast_sigterm_tensor", "_should_check_val_fx", "_results.batch_size")),
        f"{LOOP}.batch_progress.total.started",
        f"{LOOP}.automatic_optimization.optim_progress.optimizer.step.total.completed",
        f"{LOOP}.manual_optimization.optim_step_progress.total.completed",
    ],
)
def test_what_we_assign_to_exists(name):
    """Assigning to an attribute that Lightning has renamed would do nothing, in silence."""
    owner, _, last = name.rpartition(".")
    trainer = Trainer(accelerator="cpu", logger=False)
    assert hasattr(attrgetter(owner)(trainer) if owner else trainer, last)
