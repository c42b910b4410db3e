import json

import numpy as np
import pytest
from PIL import Image

from tests.running import command, on_two_ranks, refusal


def result(path, *words):
    command("evaluate", *words, f"out={path}")
    return json.loads(path.read_text())


@pytest.mark.slow
def test_a_sweep_has_the_scores_of_single_commands_in_one_table_and_plot(trained, tiny_dinov2, tmp_path, capsys):
    words = [f"checkpoint={trained}", "seeds=0-3,7", "max_reference=20", *tiny_dinov2]
    rows = result(tmp_path / "sweep.json", "-m", *words, "guidance=1,2.5", "weights=ema,model")
    table = (tmp_path / "sweep.md").read_text()
    assert capsys.readouterr().out == table and len(table.splitlines()) == 6
    single = result(tmp_path / "one.json", *words, "guidance=2.5")
    assert rows[2] == {"settings": {"guidance": 2.5, "weights": "ema"}, **single} and single["count"] == 5
    cells = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()]
    assert (cells[0], cells[4]) == (["guidance", "weights", "fd_dinov2"], ["2.5", "ema", f"{single['fd_dinov2']:.4g}"])
    assert Image.open(tmp_path / "sweep.png").width > 500

    assert "steps" in refusal(result, tmp_path / "sweep.json", "-m", *words, "steps=2,0")
    assert [row["settings"] for row in json.loads((tmp_path / "sweep.json").read_text())] == [{"steps": 2}]
    (tmp_path / "README.md").write_text("mine")
    assert "README.md exists" in refusal(result, tmp_path / "README.json", "-m", *words, "guidance=1,2")
    assert "several values" in refusal(result, tmp_path / "no.json", "-m", *words)


def test_a_sample_batch_holds_the_pngs_and_scores_as_they_do(trained, tiny_dinov2, photos, tmp_path):
    words = ["sample", f"checkpoint={trained}", "seeds=0-4", "class_idx=all", "batch_size=2"]
    command(*words, f"out={tmp_path / 'pngs'}")
    for _ in range(2):
        command(*words, f"out={tmp_path / 'batch.npz'}")
    on_two_ranks(*words, "trainer.devices=2", "trainer.accelerator=cpu", f"out={tmp_path / 'shared.npz'}")
    batch = np.load(tmp_path / "batch.npz")
    pngs = np.stack([Image.open(tmp_path / "pngs" / f"{seed:06d}.png").convert("RGB") for seed in range(5)])
    np.testing.assert_array_equal(batch["arr_0"], pngs, strict=True)
    np.testing.assert_array_equal(batch["arr_1"], range(5))
    np.testing.assert_allclose(np.load(tmp_path / "shared.npz")["arr_0"].astype(int), pngs, atol=1)

    np.savez_compressed(tmp_path / "real.npz", np.stack([Image.open(path) for path in photos.rglob("*.png")]))
    folders = [f"images={tmp_path / 'pngs'}", f"reference={photos}"]
    batches = [f"images={tmp_path / 'batch.npz'}", f"reference={photos}"]
    assert "is of 16 px" in refusal(command, "evaluate", batches[0], f"reference={tmp_path / 'real.npz'}", *tiny_dinov2)
    scores = [result(tmp_path / "score.json", *pair, *tiny_dinov2) for pair in (folders, batches)]
    assert scores[0]["fd_dinov2"] == pytest.approx(scores[1]["fd_dinov2"], rel=1e-4)
    same = result(tmp_path / "score.json", f"images={tmp_path / 'real.npz'}", f"reference={photos}", *tiny_dinov2)
    assert (same["fd_dinov2"], same["precision_dinov2"], same["recall_dinov2"]) == pytest.approx((0, 1, 1), abs=1e-4)
    assert "not an earlier sample" in refusal(command, *words, f"out={tmp_path / 'real.npz'}")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.zeros((4, 8, 8, 3), np.float32)}, "must be uint8"),
        ({"arr_0": np.zeros((4, 3, 8, 8), np.uint8)}, "(pictures, height, width, 3)"),
        ({"images": np.zeros((4, 8, 8, 3), np.uint8)}, "no array named arr_0"),
        (None, "damaged"),
    ],
)
def test_a_wrong_batch_is_refused_with_its_fault(photos, tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays) if arrays else (tmp_path / "bad.npz").write_text("PK")
    assert message in refusal(command, "evaluate", f"images={tmp_path / 'bad.npz'}", f"reference={photos}")
