"""Whatever happens to a run, the same command ends it as if nothing had. `SOAK_SEED` draws other faults."""

import os
import sys
from collections import Counter
from contextlib import closing
from random import Random

import pytest

from tests.conformance.recipes import ALL
from tests.running import assert_same_run
from tests.soak import faults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It sets another process's limits.")

SEED = os.environ.get("SOAK_SEED", "0")
LAYOUTS = {
    "single": "data.num_workers=2",
    "ddp": "data.num_workers=1 trainer.devices=2 data.batch_size=2",
    "fsdp": "data.num_workers=1 trainer.devices=2 data.batch_size=2 trainer.strategy=fsdp sharded_checkpoints=true",
}
USUAL = "save_every=3 eval_every=11 callbacks.previews.count=1 stall_timeout=10 trainer.enable_progress_bar=false"

_RUNS = [(name, layout) for number, name in enumerate(ALL) for layout in ("single", ("ddp", "fsdp")[number % 2])]
_FAULTS = 200


def soak(user, layout, chosen, random, folder):
    def run_in(name):
        def words(run_dir):
            return user.words("train", run_dir, *USUAL.split(), *LAYOUTS[layout].split())

        return closing(faults.Run(folder / name, words, 1 + (layout != "single"), random))

    with run_in("disturbed") as disturbed, run_in("undisturbed") as undisturbed:
        for fault in chosen:
            print(fault.__name__, "after step", disturbed.furthest, flush=True)
            fault(disturbed)
        faults.killed_job(disturbed)
        end = disturbed.furthest + 4
        assert_same_run(disturbed.to_the_end(end), undisturbed.to_the_end(end))
    assert not list(disturbed.folder.rglob("*.partial"))
    print(f"{user.name}, {layout}: {end} steps, {dict(Counter(fault.__name__ for fault in chosen))}")


@pytest.mark.soak
@pytest.mark.parametrize(("user", "layout"), _RUNS, indirect=["user"])
def test_two_hundred_faults(user, layout, tmp_path):
    random, count = (
        Random(f"{SEED} {user.name} {layout}"),
        len(range(_RUNS.index((user.name, layout)), _FAULTS, len(_RUNS))),
    )
    kinds = [*faults.FAULTS, *[faults.frozen_rank] * (layout != "single")]
    chosen = [*kinds, *random.choices(kinds, k=count - len(kinds))]
    soak(user, layout, random.sample(chosen, count), random, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("user", "layout", "names"),
    [
        ("sd_finetune", "single", "damaged_entry deleted_cache dead_worker frozen_worker damaged_cache full_disk"),
        pytest.param(
            "latent_unet",
            "fsdp",
            "damaged_entry dead_worker damaged_checkpoint frozen_rank",
            marks=pytest.mark.thorough,
        ),
    ],
    indirect=["user"],
)
def test_a_few_faults(user, layout, names, tmp_path):
    soak(user, layout, [getattr(faults, name) for name in names.split()], Random(SEED), tmp_path)
