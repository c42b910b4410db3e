"""Each variant's losses and default sample stay as they were recorded. Only a corrected fault may change them."""

import json
from pathlib import Path

import numpy as np

from tests.conformance.recipes import VARIANTS, each
from tests.running import series

RECORDED = Path(__file__).with_name("recorded.json")


def observed(user, out):
    values = {"losses": list(series(user.finished).values())}
    if user.variant != "decoder":
        sample = np.load(user.run("sample", out, "seeds=5", "decode=false") / "000005.npy").ravel()
        values["sample"] = sample[np.linspace(0, len(sample) - 1, 16).astype(int)].tolist()
    return values


@each(VARIANTS)
def test_losses_and_samples_are_the_recorded_ones(user, tmp_path):
    found, wanted = observed(user, tmp_path), json.loads(RECORDED.read_text())[f"{user.name}-{user.variant}"]
    np.testing.assert_allclose(found["losses"], wanted["losses"], rtol=1e-3)
    np.testing.assert_allclose(found.get("sample", []), wanted.get("sample", []), rtol=5e-3, atol=5e-3)
