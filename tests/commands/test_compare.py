"""`compare`, on runs that are written by hand and on a real sweep."""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lightning_diffusion.reports.runs import read_run
from tests.browser import opened
from tests.running import TINY, checkpoint, command, finish, metrics, process, refusal, series, train

NASTY = "=1+1 <b>a_b & 100%</b> | $x$"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(folder, config, lines):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.yaml").write_text(yaml.safe_dump({"run_dir": str(folder), **config}))
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def table(*words):
    command("compare", *words)
    with Path("report/table.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_two_keys_and_three_seeds_become_means_and_deviations():
    for rate in (0.01, 0.002):
        for name in ("plain", NASTY):
            for seed in range(3):
                config = {"seed": seed, "optimizer": {"lr": rate}, "model": {"name": name, "width": len(name)}}
                config |= {"derived": {"model.width": {"value": len(name)}}, "logger": {"csv": {"save_dir": seed}}}
                lines = [
                    {"step": step, "val/loss": rate * step + seed**2, "perf/elapsed_seconds": step} for step in (1, 2)
                ]
                write_run(f"sweep/lr={rate},name={len(name)},seed={seed}", config, lines)
    rows = table("sweep")
    assert list(rows[0])[:6] == ["model.name", "optimizer.lr", "runs", "step", "val/loss", "val/loss std"]
    assert [(row["model.name"], row["optimizer.lr"]) for row in rows][::3] == [
        (f"'{NASTY}", "0.002"),
        ("plain", "0.01"),
    ]
    values = [0.02 + seed**2 for seed in range(3)]
    found = float(rows[3]["val/loss"]), float(rows[3]["val/loss std"])
    assert found == pytest.approx((statistics.mean(values), statistics.stdev(values)))
    assert "1.7 ± 2.1" in Path("report/table.md").read_text(encoding="utf-8")
    assert r"a\_b \& 100\%" in Path("report/table.tex").read_text() and "<b>" not in Path(
        "report/index.html"
    ).read_text("utf-8")
    assert all(Path(f"report/curves_by_{axis}.pdf").stat().st_size for axis in ("step", "time"))
    assert Path("report/scores.pdf").stat().st_size
    assert table("sweep/*seed=0", "sweep/lr=0.01,name=5,seed=1", "scores=[val/loss]")[3]["runs"] == "2"


def test_runs_that_are_still_training_are_compared_at_a_step_that_all_have_reached(capsys):
    write_run("runs/a", {"seed": 0}, [{"step": step, "val/loss": 10 / step} for step in (1, 2, 5)])
    write_run("runs/b", {"seed": 1}, [{"step": step, "val/loss": 20 / step} for step in (1, 2)])
    write_run("runs/c", {"seed": 2}, [])
    with Path("runs/b/metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "val/lo')
    (row,) = table("runs")
    assert (row["runs"], row["step"], row["val/loss"]) == ("2", "2", "7.5")
    assert "logged nothing yet, and are left out: c" in capsys.readouterr().err


def test_a_diverged_run_does_not_show_its_last_good_value():
    write_run("a", {"seed": 0}, [{"step": 1, "val/loss": 1.0}, {"step": 2, "val/loss": None}])
    assert table("a")[0]["val/loss"] == "nan"


def test_a_long_log_is_thinned_and_keeps_its_last_line_and_its_rare_scores():
    lines = [
        {"step": step, "train/loss": 1 / step, **({"mine": step} if step % 777 == 0 else {})}
        for step in range(1, 20_001)
    ]
    write_run("a", {}, lines)
    run = read_run(Path("a"))
    assert run.series["mine"][:, 2].tolist() == list(range(777, 20_001, 777))
    assert run.series["train/loss"][-1, 2] == 1 / 20_000 and len(run.series["train/loss"]) < 1100


def test_a_method_is_named_by_its_class_and_a_swept_score_by_its_bare_name():
    own = {"_target_": "mine.Method", **{f"key{number}": number for number in range(7)}}
    write_run("base", {"init_from": None, "model": {"_target_": "Plain"}}, [{"step": 1, "val/loss": 1.0, "off": 0}])
    write_run("mine", {"init_from": "base", "model": own}, [{"step": 1, "val/loss": 2.0, "off": 0}])
    results = [{"checkpoint": "mine", "settings": {"steps": steps}, "fid": 8.0 / steps} for steps in (1, 4)]
    Path("fid.json").write_text(json.dumps(results))
    assert "off" not in table("base", "mine")[0]
    row = table("base", "mine", "fid.json", "scores=[eval/fid]")[1]
    assert (row["model._target_"], row["eval/fid steps=1"], row["eval/fid steps=4"]) == ("mine.Method", "8.0", "2.0")
    assert [path.name for path in Path("report").glob("*.png")] == ["scores.png"]


def test_mistakes():
    write_run("a", {}, [{"step": 1, "val/loss": 1.0}])
    assert "b does not exist" in refusal(command, "compare", "b")
    assert "val/loss?" in refusal(command, "compare", "a", "scores=[val/los]")
    assert "out" in refusal(command, "compare", "a", "ot=report")
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("mine")
    assert "no run in paper" in refusal(command, "compare", "paper")
    assert "not from an earlier report" in refusal(command, "compare", "a", "out=paper")


@pytest.mark.slow
def test_a_sweep_grows_without_retraining_and_is_scored_and_shown(tiny_dinov2):
    def sweep(*words):
        with process("train", *TINY, "eval_every=3", "-m", "run_dir=sweep", *words) as child:
            finish(child)

    sweep("optimizer.lr=1e-3,1e-2")
    first = Path("sweep/optimizer.lr=0.001").rename("sweep/0-optimizer.lr=0.001")  # as an earlier release named it
    before = metrics(first)
    sweep("seed=0,1", "optimizer.lr=1e-3")
    assert sorted(path.name for path in Path("sweep").glob("*=*")) == [first.name, "optimizer.lr=0.01", "seed=1"]
    assert metrics(first) == before

    command("evaluate", "-m", "checkpoint=sweep", "guidance=1,2", "seeds=0-3", "max_reference=8", *tiny_dinov2)
    results = json.loads(Path("sweep/scores.json").read_text())
    assert results[0]["protocol"]["departures"][:2] == ["4 samples, not 50,000", "not DINOv2's ViT-L/14"]
    moved = shutil.move("sweep", "moved")
    without_torch = "import sys; sys.modules['torch'] = None; from lightning_diffusion.commands.cli import main; main()"
    subprocess.run([sys.executable, "-c", without_torch, "compare", moved], check=True)
    slow, fast = table(moved)
    assert (slow["optimizer.lr"], slow["runs"], fast["runs"]) == ("0.001", "2", "1")
    own = [one["fd_dinov2"] for one in results if "=0.01" not in one["checkpoint"] and one["settings"]["guidance"] == 2]
    assert float(slow["eval/fd_dinov2 guidance=2"]) == pytest.approx(statistics.mean(own))
    assert [slow[f"eval/nfe guidance={scale}"] for scale in (1, 2)] == ["3.0", "6.0"]  # two steps of Heun's
    assert float(fast["val/loss"]) == series(Path("moved/optimizer.lr=0.01"), "val/loss")[6]
    with opened(Path("report/index.html"), 360) as tab:
        assert tab.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 3 + 3
        assert tab.locator("tbody tr").count() == 2


@pytest.mark.slow
def test_each_launch_records_its_origin_and_no_export_does(monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()

    source = "from lightning_diffusion import MaskDiTModule\n\nclass Mine(MaskDiTModule):\n    pass\n"
    Path("my_origin.py").write_text(source)
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    Path("my_origin.py").write_text(f"{source}# an uncommitted remark\n")
    monkeypatch.syspath_prepend(Path.cwd())
    for steps in (2, 4):
        run = train(Path("run"), "model._target_=my_origin.Mine", f"trainer.max_steps={steps}")
    first, second = (json.loads(path.read_text()) for path in sorted(run.glob("launches/*/launch.json")))
    assert (first["step"], second["step"], second["command"][-1]) == (0, 2, "trainer.max_steps=4")
    assert second["code"]["my_origin"]["commit"] == git("rev-parse", "HEAD")
    assert "+# an uncommitted remark" in (run / "launches/0002/my_origin.diff").read_text()
    assert second["packages"]["lightning"] == checkpoint(run)["pytorch-lightning_version"]
    assert second["hardware"]["cores"] == os.cpu_count()
    elapsed = list(series(run, "perf/elapsed_seconds").values())
    assert len(elapsed) == 4 and elapsed == sorted(elapsed)
    command("export", "checkpoint=run", "out=a.safetensors")
    assert git("rev-parse", "HEAD").encode() not in Path("a.safetensors").read_bytes()
