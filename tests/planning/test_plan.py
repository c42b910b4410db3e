import json
import shlex
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from lightning_diffusion import MaskDiTData, load_model
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.planning.cards import CARDS, Card, find_card, listed_card
from lightning_diffusion.runtime.hardware import peak_memory_mb, resident_bytes
from tests.conformance.recipes import each_and_its_variants
from tests.conftest import unavailable
from tests.forks import in_a_fork
from tests.running import TINY, checkpoint, command, files_of, metrics, planned, refusal, series, train

MIB = 1024  # in a GiB
WIDE = [*TINY, "model.width=256", "model.depth=4", "data.resolution=32", "data.batch_size=48", "eval_every=6"]


@each_and_its_variants("slow")
def test_the_state_and_the_checkpoint_are_a_real_runs_and_nothing_is_written(user, tmp_path):
    plan = planned(tmp_path, *user.words("train", tmp_path / "run", "eval_every=2")[1:])
    parts, saved = plan["parts_gib"], checkpoint(user.finished)
    held = MIB * (parts["weights"] + parts["optimizer"] + parts["ema"])
    assert held == pytest.approx(metrics(user.finished)[-1]["perf/state_memory_mb"], rel=0.03)
    moments = [tensor for state in saved["optimizer_states"][0]["state"].values() for tensor in state.values()]
    stored = sum(tensor.nbytes for tensor in [*saved["state_dict"].values(), *saved.get("ema", {}).values(), *moments])
    assert plan["checkpoint_gib"] == pytest.approx(stored / 2**30, rel=0.03)
    assert plan["fits"] and plan["card"] == "cpu" and parts["activations"] > 0 and plan["steps"] == 4
    assert list(files_of(tmp_path)) == ["plan.json"]


def test_flops_are_those_that_torch_counts_in_a_real_step_and_give_the_least_time(trained, tmp_path):
    module, batch = load_model(trained).train(), MaskDiTData().splits[0].batch(BatchPlan([0] * 8, [0] * 8))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module.loss(batch)["loss"].mean().backward()
    plan = planned(tmp_path, *TINY, "card=a100", "trainer.devices=2", "trainer.accumulate_grad_batches=3")
    # A fused backward pass works the attention's scores out again.
    assert 1 <= plan["flops_per_step"] / (6 * counter.get_total_flops()) < 1.05
    assert plan["least_run_seconds"] == pytest.approx(6 * plan["flops_per_step"] / 2 / 312e12)
    assert (plan["precision"], planned(tmp_path, *TINY, "card=V100")["precision"]) == ("bf16-mixed", "16-mixed")


@pytest.mark.slow
def test_fsdp_divides_the_state_within_a_node_or_over_all(tmp_path):
    def state(*words):
        parts = planned(tmp_path, *WIDE, "card=h100", "trainer.devices=4", "trainer.num_nodes=2", *words)["parts_gib"]
        return [parts[name] for name in ("weights", "gradients", "optimizer", "ema")]

    whole, fsdp = torch.tensor(state()), "trainer.strategy=fsdp"
    assert state(fsdp) == pytest.approx((whole / 4).tolist(), rel=0.01)
    assert state(fsdp, "fsdp.hybrid=false") == pytest.approx((whole / 8).tolist(), rel=0.01)
    assert state(fsdp, "fsdp.cpu_offload=true") == [0] * 4


@pytest.mark.parametrize("optimizer", ["sgd", "muon", pytest.param("adamw8bit", marks=pytest.mark.slow)])
def test_another_optimizers_state(tmp_path, optimizer):
    if optimizer == "adamw8bit" and not find_spec("bitsandbytes"):
        unavailable("the 8bit extra is not installed")
    words = [f"optimizer={optimizer}", "model.width=128", "trainer.max_steps=1"]
    parts = planned(tmp_path, *TINY, *words)["parts_gib"]
    held = metrics(train(tmp_path / "run", *words))[-1]["perf/state_memory_mb"]
    assert MIB * (parts["weights"] + parts["optimizer"] + parts["ema"]) == pytest.approx(held, rel=0.05)


@pytest.mark.slow
def test_a_mask_schedule_is_planned_at_its_least_masking(tmp_path):
    peaks = [
        planned(tmp_path, *WIDE, word)["peak_memory_gib"]
        for word in ("model.mask_ratio=0.5", "model.mask_schedule=cosine2", "model.mask_ratio=0")
    ]
    assert 1.3 * peaks[0] < peaks[1] == pytest.approx(peaks[2], rel=0.02)


def with_room_for(gib, monkeypatch):
    monkeypatch.setitem(CARDS, "toy", Card(0.8 + gib / 0.965, 1, 1, 1))
    return ["card=toy", "fit=true"]


@pytest.mark.slow
def test_fit_takes_the_largest_batch_that_fits_and_its_command_gives_the_same_run(tmp_path, monkeypatch):
    words = [*WIDE, "trainer.precision=32", "trainer.max_steps=2", "eval_every=0", f"run_dir={tmp_path / 'a b'}"]
    room = planned(tmp_path, *words, "card=h100", "data.batch_size=13")["peak_memory_gib"]
    plan = planned(tmp_path, *words, *with_room_for(room, monkeypatch))
    assert plan["overrides"] == ["data.batch_size=12", "trainer.accumulate_grad_batches=4"] and plan["fits"]
    command(*shlex.split(plan["command"])[1:])
    assert series(tmp_path / "a b") == pytest.approx(series(train(tmp_path / "whole", *words[:-1])), rel=1e-4)


@pytest.mark.slow
def test_fit_shards_only_when_nothing_cheaper_will_do(tmp_path, monkeypatch, capsys):
    words = [*WIDE, "trainer.devices=8", "data.batch_size=1", "eval_every=0", "model.depth=16"]
    recomputed = planned(tmp_path, *words, "card=h100", "activation_checkpointing=true")["peak_memory_gib"]
    for share, wanted in ((1.01, ["activation_checkpointing=0.8"]), (0.6, ["trainer.strategy=fsdp"])):
        assert planned(tmp_path, *words, *with_room_for(share * recomputed, monkeypatch))["overrides"] == wanted
    hopeless = planned(tmp_path, *words, *with_room_for(1e-4, monkeypatch))
    assert (hopeless["fits"], hopeless["overrides"]) == (False, []) and "No setting" in capsys.readouterr().out


def test_fit_drops_activation_checkpointing_on_a_card_that_does_not_need_it(tmp_path, monkeypatch):
    words = [*WIDE, "eval_every=0", "activation_checkpointing=true"]
    peak = planned(tmp_path, *words, "card=h100", "activation_checkpointing=false")["peak_memory_gib"]
    for share, wanted in ((1.01, ["activation_checkpointing=false"]), (0.99, ["activation_checkpointing=0.1"])):
        assert planned(tmp_path, *words, *with_room_for(share * peak, monkeypatch))["overrides"] == wanted


@pytest.mark.slow
def test_fit_takes_a_whole_fine_tune_to_bf16_weights_before_it_offloads(tmp_path, monkeypatch):
    words = ["experiment=sd15_lora", "model.adapter=none", "data.batch_size=1", "eval_every=0", "callbacks.ema=null"]
    words += ["activation_checkpointing=true", "model.half_precision_base=false"]
    room = 1.01 * planned(tmp_path, *words, "card=h100", "trainer.precision=bf16-true")["peak_memory_gib"]
    assert planned(tmp_path, *words, *with_room_for(room, monkeypatch))["overrides"] == [
        "trainer.precision=bf16-true",
        "activation_checkpointing=0.9",
    ]


def test_fit_shards_across_nodes_that_have_one_card_each(tmp_path, monkeypatch):
    words = [*WIDE, "trainer.num_nodes=8", "data.batch_size=1", "eval_every=0", "model.depth=16"]
    room = 0.5 * planned(tmp_path, *words, "card=h100")["peak_memory_gib"]
    overrides = planned(tmp_path, *words, *with_room_for(room, monkeypatch))["overrides"]
    assert overrides == ["trainer.strategy=fsdp", "fsdp.hybrid=false"]


@pytest.mark.slow
def test_fit_spends_spare_memory_on_less_recomputation(tmp_path, monkeypatch):
    words = [*WIDE, "data.batch_size=1", "eval_every=0", "model.depth=16"]
    half = planned(tmp_path, *words, "card=h100", "activation_checkpointing=0.5")["peak_memory_gib"]
    plan = planned(tmp_path, *words, *with_room_for(1.0002 * half, monkeypatch))
    assert plan["overrides"] == ["activation_checkpointing=0.5"]


@pytest.mark.slow
def test_fit_quantises_where_int8_is_faster_unless_the_user_has_chosen(tmp_path):
    words = ["experiment=flux2_klein_lora", "data.resolution=256", "eval_every=0", "fit=true"]
    fast, chosen = (planned(tmp_path, *words, "card=rtx4090", *more) for more in ([], ["model.quantize=none"]))
    assert fast["overrides"] == ["model.quantize=int8", "activation_checkpointing=false"]
    assert chosen["overrides"] == planned(tmp_path, *words, "card=h100")["overrides"] == fast["overrides"][1:]
    assert fast["flops_per_step"] == pytest.approx(chosen["flops_per_step"], rel=0.06)  # The rotations add a little.


@pytest.mark.slow
def test_a_card_without_int8_products_gets_int8_weights(tmp_path, monkeypatch):
    monkeypatch.setitem(CARDS, "toy", Card(8, 1, 1, 1))
    words = ["experiment=flux2_klein_lora", "data.resolution=256", "eval_every=0", "fit=true", "card=toy"]
    assert "model.quantize=int8_weights" in planned(tmp_path, *words)["overrides"]


def test_a_run_must_also_fit_the_host_if_that_is_known(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CARDS, "toy", Card(80, 1, 1, 1, host_gib=1))
    assert not planned(tmp_path, *TINY, "card=toy", "fit=true")["fits"]
    assert "too little host memory" in capsys.readouterr().out


def test_a_single_file_is_planned_from_its_names(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    save_file({"model.diffusion_model.out.0.bias": torch.ones(1)}, file := tmp_path / "sd.safetensors")
    plan = planned(
        tmp_path, "experiment=sd15_lora", f"model.pretrained={file}", "model.adapter=none", "eval_every=0", "card=h100"
    )
    assert plan["parts_gib"]["weights"] == pytest.approx(4 * 859_520_964 / 2**30, rel=1e-3)
    assert not list(tmp_path.glob("cache/single-file*"))


def test_mistakes(tmp_path):
    (theirs := tmp_path / "notes.json").write_text("{}")
    for words, cause in (
        (["card=rtx409"], "Did you mean rtx4090?"),
        (["model.widht=8"], "model.width"),
        (["trainer.max_stpes=8"], "max_steps"),
        (["data.root=nowhere"], "nowhere does not exist"),
        ([f"out={theirs}"], "not an earlier plan"),
        (["fsdp.cpu_offload=true"], "trainer.strategy=fsdp"),
    ):
        assert cause in refusal(command, "plan", *TINY, *words)
    assert "Name a recipe" in refusal(command, "plan", "card=h100")
    assert "nowhere does not exist" in refusal(command, "plan", "experiment=maskdit_imagenet256", "data.root=nowhere")
    assert json.loads(theirs.read_text()) == {}


@pytest.mark.parametrize(
    ("name", "known"),
    [
        *(("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA A100-SXM4-40GB", "a100-40gb")),
        *(("NVIDIA GeForce RTX 4090", "rtx4090"), ("NVIDIA RTX A6000", "a6000"), ("NVIDIA A10", "a10")),
        *(("NVIDIA GeForce RTX 3060 Laptop GPU", None), ("NVIDIA L40", None)),
    ],
)
def test_a_card_is_known_by_cudas_name(name, known):
    assert listed_card(name) is CARDS.get(known)


def growth_of_a_run(*words):
    """In GiB, in a process that has only imported the libraries."""
    before = resident_bytes()
    command("train", *words)
    return peak_memory_mb(torch.device("cpu")) / MIB - before / 2**30


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other allocators differ")
@pytest.mark.parametrize(
    "words",
    [
        "recipe=maskdit model.depth=8 data.batch_size=512",
        "recipe=latent_unet model.widths=[128,256] data.resolution=64 data.batch_size=8 data.root={captioned}",
    ],
)
def test_on_a_cpu_the_peak_is_the_growth_of_resident_memory(words, captioned, tmp_path):
    words = [*words.format(captioned=captioned).split(), "trainer.accelerator=cpu", f"run_dir={tmp_path / 'run'}"]
    words += ["trainer.max_steps=3", "sample.steps=2", "callbacks.previews.count=2", "data.val_size=2"]
    words.append("trainer.precision=32")
    plan, growth = planned(tmp_path, *words)["peak_memory_gib"], in_a_fork(growth_of_a_run, *words)
    print(f"planned {plan:.2f} GiB, resident {growth:.2f} GiB")
    assert plan == pytest.approx(growth, rel=0.25)


@pytest.mark.parametrize(
    ("name", "memory", "tflops"),
    [("16gb", 16, 58), ("RTX 5070 Ti", 16, 88), ("5070", 12, 62), ("rtx4060ti", 8, 44), ("rtx4060ti-16GB", 16, 44)],
)
def test_cards_by_name_and_by_size(name, memory, tflops):
    assert (find_card(name).memory_gib, round(find_card(name).half_tflops)) == (memory, tflops)


def test_a_devices_edition_decides_its_card():
    names = ("4070", "4070 Ti", "4070 Ti SUPER", "4070 SUPER", "4070 Laptop GPU")
    cards = [listed_card(f"NVIDIA GeForce RTX {name}") for name in names]
    assert [card and card.fp32_tflops for card in cards] == [29.1, 40.1, 44.1, 35.5, None]


@pytest.mark.slow
def test_z_image_is_planned_in_fp16(tmp_path):
    plan = planned(tmp_path, "experiment=zimage_lora", "card=t4", "model.quantize=int8", "model.swap_blocks=4")
    assert plan["fits"] and 5 < plan["peak_memory_gib"] < 13
