"""REPA."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, Dinov2Model

from lightning_diffusion import MaskDiTData, load_model
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.recipes.maskdit.alignment import Teacher, aligned_block
from lightning_diffusion.recipes.maskdit.routing import Route
from tests.recipes.maskdit.parts import scrambled
from tests.recipes.maskdit.test_prepare import prepare
from tests.running import assert_same_run, checkpoint, command, refusal, series, train


@pytest.fixture(scope="module")
def aligned(tmp_path_factory, tiny_repa):
    return train(tmp_path_factory.mktemp("aligned"), *tiny_repa, "optimizer.lr=0.02")


def test_the_default_blocks_are_the_papers_fourth_and_eighth():
    assert [aligned_block(depth, None) for depth in (12, 24, 28)] == [3, 7, 7]


@pytest.mark.parametrize("block", [0, 1])
def test_the_loss_compares_each_surviving_token_with_its_own_patch(tiny_teacher, block):
    module = scrambled(depth=3, repa_weight=0.5, repa_teacher=str(tiny_teacher), repa_block=block, pad_cls_token=True)
    outputs, features = [], torch.randn(2, 16, 8)
    module.model.blocks[block].register_forward_hook(lambda _, given, output: outputs.append(output[:, 1:]))
    keep, route = torch.rand(2, 16).argsort(1)[:, :8], Route(range(1, 2), torch.rand(2, 8).argsort(1)[:, :4])
    given = torch.randn(2, 4, 8, 8), torch.arange(2), torch.ones(2), torch.randn(2, 4, 8, 8), keep, route
    terms = module.loss_terms(*given, features)
    for example, predicted in enumerate(module.projector(outputs[0])):
        wanted = features[example, keep[example, route.kept[example]] if block else keep[example]]
        cosines = (predicted * wanted).sum(1) / predicted.norm(dim=1) / wanted.norm(dim=1)
        torch.testing.assert_close(terms["repa"][example], -cosines.mean())
    torch.testing.assert_close(terms["loss"], module.loss_terms(*given)["loss"] + 0.5 * terms["repa"])


@pytest.mark.slow
def test_the_teachers_features_are_those_of_transformers_own_preprocessing(dinov2):
    picture = Image.fromarray(np.random.default_rng(0).integers(64, 192, (8, 8, 3), np.uint8)).resize((256, 256))
    processor = AutoImageProcessor.from_pretrained(dinov2, size={"shortest_edge": 224})
    with torch.no_grad():
        wanted = Dinov2Model.from_pretrained(dinov2)(**processor(picture, return_tensors="pt")).last_hidden_state
    ours = Teacher(dinov2, None)(torch.tensor(np.array(picture)).permute(2, 0, 1)[None], 16)
    assert ours.shape == (1, 256, 384)
    assert torch.cosine_similarity(ours, wanted[:, 1:], dim=-1).mean() > 0.98


@pytest.mark.slow
def test_it_is_learnt_and_resumes_exactly(aligned, tiny_repa, tmp_path):
    assert series(aligned, "train/repa")[6] < series(aligned, "train/repa")[1] - 0.1
    train(tmp_path, *tiny_repa, "optimizer.lr=0.02", "trainer.max_steps=3")
    assert_same_run(train(tmp_path, *tiny_repa, "optimizer.lr=0.02"), aligned)


def test_exports_drop_the_projector_and_sampling_needs_no_teacher(aligned, trained, tmp_path):
    command("export", f"checkpoint={aligned}", f"out={tmp_path / 'x.safetensors'}")
    assert load_file(tmp_path / "x.safetensors").keys() == checkpoint(trained)["state_dict"].keys()
    exported, whole = load_model(tmp_path / "x.safetensors"), load_model(aligned, repa_teacher=str(tmp_path / "gone"))
    assert torch.equal(exported.pictures([1]), whole.pictures([1]))


@pytest.mark.slow
def test_a_new_stage_may_add_or_drop_it(aligned, trained, tiny_repa, tmp_path):
    frozen = ["optimizer.lr=0", "trainer.max_steps=1"]
    for name, source, words in (("added", trained, tiny_repa), ("dropped", aligned, [])):
        assert "leave out init_optimizer" in refusal(
            train, tmp_path / name, f"init_from={source}", *words, "init_optimizer=true"
        )
        after = checkpoint(train(tmp_path / name, f"init_from={source}", *words, *frozen))["state_dict"]
        assert ("projector.0.weight" in after) == bool(words)
        assert torch.equal(after["model.mask_token"], checkpoint(source)["state_dict"]["model.mask_token"])


@pytest.mark.slow
def test_latents_come_with_their_own_pictures_or_are_decoded(pictures, tiny_autoencoder, tiny_repa, tmp_path):
    latents = prepare(pictures, tmp_path / "latents", tiny_autoencoder, "data.flip=true")
    batch = MaskDiTData(latents, pictures=pictures).splits[0].batch(BatchPlan([5, 17], [0, 1]))
    picture = torch.tensor(np.array(Image.open(pictures / "bee" / "1.png"))).permute(2, 0, 1)
    assert torch.equal(batch["pixels"], torch.stack([picture, picture.flip(-1)]))

    words = [*tiny_repa, f"data.root={latents}", "trainer.max_steps=1"]
    real, decoded = train(tmp_path / "real", *words, f"data.pictures={pictures}"), train(tmp_path / "decoded", *words)
    assert series(real, "train/dsm") == series(decoded, "train/dsm")
    assert series(real, "train/repa") != series(decoded, "train/repa")

    other = shutil.copytree(pictures, tmp_path / "other")
    (other / "ant" / "0.png").unlink()
    assert "does not hold the pictures" in refusal(train, tmp_path / "x", *words, f"data.pictures={other}")
    assert "only for the teacher" in refusal(train, tmp_path / "x", f"data.root={latents}", f"data.pictures={pictures}")
    assert "that `prepare` wrote" in refusal(train, tmp_path / "x", *tiny_repa, f"data.pictures={pictures}")


@pytest.mark.slow
def test_mistakes(tiny_repa, tmp_path):
    assert "model.repa_block=1 is not" in refusal(train, tmp_path, *tiny_repa, "model.repa_block=1")
    assert "is 8 wide" in refusal(train, tmp_path, *tiny_repa, "model.repa_width=9")
    assert "Set model.repa_teacher" in refusal(train, tmp_path, *tiny_repa, f"model.repa_teacher={tmp_path}")
