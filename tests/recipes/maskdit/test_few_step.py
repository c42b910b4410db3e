"""Post-training for sampling in a few steps."""

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion import MaskDiTData, load_model
from lightning_diffusion.data.stream import BatchPlan
from tests.recipes.maskdit.test_convnet import NETWORK
from tests.running import (
    assert_same_run,
    command,
    on_two_ranks,
    refusal,
    run_model_card,
    series,
    train,
)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """It has parts that the stage must leave behind or never use: an early output and a mask token."""
    return train(
        tmp_path_factory.mktemp("parent"), "model.objective=flow", "model.internal_weight=0.5", "model.depth=2"
    )


@pytest.fixture(scope="module")
def stage(parent, resnet):
    def words(folder, *more):
        start = ["experiment=maskdit_fashion_few_step", f"init_from={parent}", f"model.few_step_features={resnet}"]
        small = ["data.root=null", "data.group_size=4", "trainer.max_time=null", "trainer.max_steps=4", "log_every=1"]
        steady = ["schedule.shape=constant", "schedule.final_factor=0", "schedule.warmup_steps=0"]
        return ["train", *start, *small, *steady, "trainer.accelerator=cpu", f"run_dir={folder}", *more]

    return words


@pytest.fixture(scope="module")
def finished(stage, tmp_path_factory):
    command(*stage(folder := tmp_path_factory.mktemp("finished")))
    return folder


@pytest.mark.parametrize("conditional", [True, False])
def test_a_group_is_of_one_class_and_one_split_and_the_same_in_any_batch(conditional):
    data = MaskDiTData(group_size=6, conditional=conditional)
    for examples in data.splits:
        source, indices = examples.source, [int(index) for index in examples.indices]
        label_of = {source.read(index).tobytes(): source.labels[index] for index in indices}
        batch = examples.batch(BatchPlan(indices[:20], list(range(20))))
        found = np.array([[label_of[one.numpy().tobytes()] for one in group] for group in batch["pixels"]])
        assert (found == batch["labels"].numpy()[:, None]).all() and (found == -1).all() != conditional
        assert len(batch["pixels"].flatten(0, 1).unique(dim=0)) > 40
        assert torch.equal(examples.batch(BatchPlan(indices[3:4], [3]))["pixels"][0], batch["pixels"][3])


def test_it_resumes_exactly_and_samples_in_two_passes_with_no_further_key(stage, finished, tmp_path):
    command(*stage(tmp_path, "trainer.max_steps=2"))
    command("train", f"run_dir={tmp_path}", "trainer.max_steps=4")
    assert_same_run(finished, tmp_path)
    module, passes = load_model(tmp_path), []
    module.model.register_forward_hook(lambda network, inputs, output: passes.append(inputs[1].tolist()))
    module.pictures([0])
    assert passes == [[1.0], [0.5]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["trainer.accumulate_grad_batches=2", "trainer.strategy=ddp", "trainer.strategy=fsdp"]
)
def test_any_layout_resumes_a_run_with_its_losses(stage, finished, layout, tmp_path):
    command(*stage(tmp_path, "trainer.max_steps=2"))
    words = stage(tmp_path, "data.batch_size=1", layout, "activation_checkpointing=true")
    if "strategy" in layout:
        on_two_ranks(*words, "trainer.devices=2")
    else:
        command(*words)
    assert series(tmp_path) == pytest.approx(series(finished), abs=1e-4)


@pytest.mark.parametrize("word", ["steps=18", "solver=heun", "guidance=2", "mu=1", "class_idx=-1"])
def test_sampling_that_it_was_not_trained_for_is_refused(finished, word, tmp_path):
    assert word.partition("=")[0] in refusal(command, "sample", f"checkpoint={finished}", f"out={tmp_path}", word)


@pytest.mark.parametrize(
    "word", ["model.mask_ratio=0.5", "data.group_size=null", "condition_dropout=0.2", "model.few_steps=null"]
)
def test_settings_that_it_would_ignore_are_refused(stage, word, tmp_path):
    assert word.partition("=")[0] in refusal(command, *stage(tmp_path, word, "sample.steps=2"))


def test_a_parent_that_is_no_flow_model_is_refused(stage, trained, tmp_path):
    assert "model.objective=edm" in refusal(command, *stage(tmp_path, f"init_from={trained}"))


@pytest.mark.slow
def test_the_exports_sample_alike_and_name_no_local_folder(finished, resnet, tmp_path):
    command("sample", f"checkpoint={finished}", "seeds=0", "class_idx=0", f"out={tmp_path}")
    command("export", f"checkpoint={finished}", "format=diffusers", f"out={tmp_path / 'out'}")
    run_model_card(tmp_path / "out")
    theirs = np.asarray(Image.open(tmp_path / "out" / "sample.png"), int)
    np.testing.assert_allclose(theirs, Image.open(tmp_path / "000000.png"), atol=1)
    command("export", f"checkpoint={finished}", f"out={(file := tmp_path / 'model.safetensors')}")
    assert resnet.name.encode() not in file.read_bytes()
    assert torch.equal(load_model(file).pictures([1]), load_model(finished).pictures([1]))


@pytest.mark.slow
def test_a_convolutional_network_learns(stage, tmp_path):
    words = ["recipe=maskdit", NETWORK, "model.objective=flow", "trainer.max_steps=60", "eval_every=0"]
    command("train", *words, "trainer.accelerator=cpu", f"run_dir={tmp_path / 'parent'}")
    further = [f"init_from={tmp_path / 'parent'}", "data.group_size=16", "trainer.max_steps=80", "log_every=20"]
    command(*stage(tmp_path / "run", *further, "eval_every=80"))
    assert series(tmp_path / "run")[80] < 0.7 * series(tmp_path / "run")[20]
    assert series(tmp_path / "run", "val/loss")[80] < series(tmp_path / "run")[20]


@pytest.mark.slow
def test_on_latents_the_gradient_passes_through_the_decoder(stage, photos, tiny_autoencoder, tmp_path):
    latents, coder = tmp_path / "latents", f"model.autoencoder={tiny_autoencoder}"
    command("prepare", "recipe=maskdit", f"source={photos}", f"out={latents}", "data.resolution=16", coder)
    train(tmp_path / "parent", f"data.root={latents}", "model.objective=flow", "model.prediction=clean")
    command(*stage(tmp_path / "run", f"data.root={latents}", f"init_from={tmp_path / 'parent'}"))
    module = load_model(tmp_path / "run")
    assert module.pictures([0]).shape == (1, 3, 16, 16)
    x = torch.randn(2, 2, 8, 8, requires_grad=True)
    wanted = module.codec.autoencoder.network.decode(x / 0.5 + 0.25).sample
    gradients = [torch.autograd.grad(one.square().sum(), x) for one in (module.codec.decode_with_gradients(x), wanted)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("word", ["compile=aot_eager", "trainer.precision=bf16-mixed", "trainer.precision=bf16-true"])
def test_compiling_and_bf16_track_fp32(stage, finished, word, tmp_path):
    command(*stage(tmp_path, word, "trainer.max_steps=2"))
    assert list(series(tmp_path).values()) == pytest.approx(list(series(finished).values())[:2], abs=0.02)
