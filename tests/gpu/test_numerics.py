"""CUDA gives what the CPU gives."""

import gc
from functools import partial

import numpy as np
import pytest
import torch

from lightning_diffusion import MaskDiTData, MaskDiTModule
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.diffusion.randomness import ExampleRandom, example_keys
from lightning_diffusion.models.families.registry import FAMILIES, open_family
from tests.recipes.maskdit.parts import EVERYTHING
from tests.running import QUICK, assert_same_run, command, finish, series, train, train_text, training
from tests.simulated import needs_real_gpu

CUDA = ["trainer.accelerator=cuda", "model.width=64", "model.decoder_width=32", "trainer.max_steps=30"]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return train(tmp_path_factory.mktemp("cpu"), *CUDA, "trainer.accelerator=cpu")


def test_draws_are_the_cpus():
    keys = example_keys(0, "train", torch.arange(16))
    cpu, cuda = ExampleRandom(keys), ExampleRandom(keys.cuda())
    assert torch.equal(cpu.permutation("mask", 256), cuda.permutation("mask", 256).cpu())
    torch.testing.assert_close(cpu.normal("noise", 4096), cuda.normal("noise", 4096).cpu())


@pytest.mark.parametrize(
    ("words", "tolerance"),
    [
        ("trainer.precision=32 tf32=false", 1e-3),
        ("trainer.precision=auto eval_every=15", 0.05),
        ("trainer.precision=16-mixed fp16_loss_scale=1024 trainer.gradient_clip_val=100", 0.05),
        ("trainer.precision=bf16-true", 0.05),
        pytest.param("trainer.precision=fp8", 0.05, marks=needs_real_gpu),
        pytest.param("compile=true activation_checkpointing=true", 0.05, marks=needs_real_gpu),
        pytest.param("compile=reduce-overhead", 0.05, marks=needs_real_gpu),
        ("compile=auto", 0.05),
    ],
)
def test_losses_track_the_cpus(on_cpu, tmp_path, words, tolerance):
    assert series(train(tmp_path, *CUDA, *words.split())) == pytest.approx(series(on_cpu), rel=tolerance)


@pytest.mark.parametrize(
    "words",
    [
        "",
        *(
            pytest.param(words, marks=needs_real_gpu)
            for words in ("compile=true", "trainer.strategy=fsdp", "trainer.strategy=fsdp fsdp.cpu_offload=true")
        ),
    ],
)
@pytest.mark.slow
def test_the_fast_options_track_the_cpus(tiny_repa, tmp_path, words):
    common = [*CUDA, *EVERYTHING, *tiny_repa]
    with training(tmp_path / "cuda", *common, *words.split()) as child:
        finish(child)
    cpu = train(tmp_path / "cpu", *common, "trainer.accelerator=cpu")
    assert series(tmp_path / "cuda", "train/dsm") == pytest.approx(series(cpu, "train/dsm"), rel=0.05)


def test_the_loss_and_its_gradient_never_wait_for_the_host():
    module = MaskDiTModule(1, 8, 10).cuda()
    batch = MaskDiTData().splits[0].batch(BatchPlan([0, 1], [0, 1])).to(module.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        module.loss(batch)["loss"].mean().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.model.final_layer.linear.weight.grad.any()


@pytest.mark.slow
def test_resume_is_exact(tmp_path):
    for name, steps in (("parts", 11), ("parts", 30), ("whole", 30)):
        words = ["trainer.deterministic=true", "data.num_workers=2", f"trainer.max_steps={steps}"]
        with training(tmp_path / name, *CUDA, *words) as child:
            finish(child)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_seed_gives_the_cpus_sample(on_cpu, tmp_path):
    for device in ("cpu", "cuda"):
        words = [f"out={tmp_path / device}", f"trainer.accelerator={device}", "seeds=3", "decode=false", "churn=2"]
        command("sample", f"checkpoint={on_cpu}", *words, "trainer.precision=32")
    np.testing.assert_allclose(*(np.load(tmp_path / device / "000003.npy") for device in ("cpu", "cuda")), atol=1e-3)


@needs_real_gpu
@pytest.mark.parametrize(
    "words", ["", "fsdp.cpu_offload=true", "trainer.precision=16-mixed fp16_loss_scale=1024", "trainer.strategy=ddp"]
)
def test_sharded_runs_track_the_cpus_and_resume_on_one_gpu(on_cpu, tmp_path, words):
    devices = min(2, torch.cuda.device_count())
    layout = ["trainer.strategy=fsdp", f"trainer.devices={devices}", f"data.batch_size={8 // devices}", *words.split()]
    with training(
        tmp_path, *CUDA, *layout, "trainer.max_steps=20", "eval_every=10", "trainer.gradient_clip_val=100"
    ) as child:
        finish(child)
    assert series(train(tmp_path, *CUDA, "trainer.gradient_clip_val=100")) == pytest.approx(series(on_cpu), rel=0.05)


@pytest.mark.parametrize(
    "words", ["model.half_precision_base=true activation_checkpointing=true", "data.random_crop=true"]
)
@pytest.mark.slow
def test_an_sdxl_lora_tracks_the_cpus(captioned, tmp_path, words):
    common = [
        "model.pretrained=miniature-xl",
        "model.adapter=lora",
        "data.buckets=true",
        "eval_every=2",
        *words.split(),
    ]
    cpu, cuda = (
        train_text("sd_finetune", tmp_path / d, captioned, *common, f"trainer.accelerator={d}") for d in ("cpu", "cuda")
    )
    assert series(cuda) == pytest.approx(series(cpu), rel=0.05)


@pytest.mark.parametrize(
    ("backbone", "further"),
    [
        ("qwen21", "model.long_asset_tokens=64"),
        ("flux2", "compile=false"),
        pytest.param("krea2", "compile=true", marks=needs_real_gpu),
    ],
)
def test_a_sparse_ultratex_lora_tracks_the_cpus(assets, tmp_path, backbone, further):
    words = [
        f"model.backbone={backbone}",
        "model.adapter=lora",
        "model.keep_ratio=0.7",
        "model.half_precision_base=true",
    ]
    words += [
        "recipe=ultratex",
        *QUICK,
        "data.batch_size=1",
        "trainer.max_steps=3",
        "callbacks.previews.count=1",
        "data.cache_latents=false",
        f"data.root={assets}",
        "activation_checkpointing=true",
    ]
    command("train", *words, f"run_dir={tmp_path / 'cpu'}", "model.half_precision_base=false")
    command("train", *words, f"run_dir={tmp_path / 'cuda'}", "trainer.accelerator=cuda", "eval_every=3", further)
    assert series(tmp_path / "cuda") == pytest.approx(series(tmp_path / "cpu"), rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_encoder_without_room_on_the_card_is_streamed_through_it(family, monkeypatch):
    card, opened, peaks, rows = torch.device("cuda", 0), open_family("miniature", family), [], []
    for working in (0, 2**50):
        monkeypatch.setattr("lightning_diffusion.runtime.offloading._WORKING_BYTES", working)
        gc.collect()
        before = torch.cuda.memory_allocated()
        encode = partial(opened.encode_prompt, opened.text_pipeline(card), device=card)
        with torch.no_grad():
            rows.append(encode("the digit seven").cpu())
        peaks.append(torch.cuda.memory_allocated() - before)
        del encode
    torch.testing.assert_close(*rows)
    assert peaks[1] < 0.2 * peaks[0]


@pytest.mark.parametrize("words", ["model.objective=diffusion", "data.mode=random_length"])
@pytest.mark.slow
def test_osufusion_tracks_the_cpus(maps, tmp_path, words):
    for device in ("cpu", "cuda"):
        command(
            "train",
            "recipe=osufusion",
            f"data.root={maps}",
            *QUICK,
            words,
            f"run_dir={tmp_path / device}",
            f"trainer.accelerator={device}",
            "eval_every=4",
        )
    assert series(tmp_path / "cuda") == pytest.approx(series(tmp_path / "cpu"), rel=0.05)
