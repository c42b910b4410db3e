import json
import os

import numpy as np
import pytest
import scipy.linalg
import torch
import torch_fidelity
from PIL import Image, ImageFilter
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.metrics.pairwise import polynomial_kernel
from sklearn.neighbors import NearestNeighbors
from torch_fidelity import feature_extractor_inceptionv3 as fidelity_inception

from lightning_diffusion.files.cache_location import cache_folder
from lightning_diffusion.files.decoding import open_image
from lightning_diffusion.files.images import centre_crop
from lightning_diffusion.metrics.features import DINOv2, Inception
from lightning_diffusion.metrics.formulas import (
    frechet_distance,
    inception_score,
    kernel_distance,
    precision_and_recall,
)
from lightning_diffusion.metrics.statistics import Statistics
from tests.running import command, refusal


def evaluate(tmp_path, *words):
    command("evaluate", *words, f"out={tmp_path / 'score.json'}")
    return json.loads((tmp_path / "score.json").read_text())


@pytest.fixture(scope="module")
def inception_weights(tmp_path_factory):
    """Random weights, scaled so that features neither vanish nor explode on the way through."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fidelity_inception, "load_state_dict_from_url", lambda *args, **options: None)
        patch.setattr(fidelity_inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        network = fidelity_inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    path = tmp_path_factory.mktemp("inception") / "stand-in.pth"
    torch.save(network.state_dict(), path)
    return path


def test_distances_match_their_formulas():
    random = np.random.default_rng(0)
    real, fake = random.normal(size=(60, 5)), random.normal(1, 2, size=(60, 5))
    ours = [Statistics.of(torch.from_numpy(features).split(7)) for features in (real, fake)]
    a, b = np.cov(real.T), np.cov(fake.T)
    frechet = ((real.mean(0) - fake.mean(0)) ** 2).sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(*ours) == pytest.approx(frechet, rel=1e-9)
    within = sum(polynomial_kernel(x)[~np.eye(60, dtype=bool)].mean() for x in (real, fake))
    kernel = within - 2 * polynomial_kernel(real, fake).mean()
    assert kernel_distance(ours[0].features, ours[1].features)[0] == pytest.approx(kernel, rel=1e-9)


def test_inception_score_precision_and_recall_match_their_formulas():
    random = np.random.default_rng(0)
    logits = random.normal(size=(6000, 4)) * np.linspace(0.1, 4, 6000)[:, None]
    parts = np.split(softmax(logits, axis=1), [5000])
    wanted = np.mean([np.exp(entropy(part, part.mean(0), axis=1).mean()) for part in parts])
    assert inception_score(torch.from_numpy(logits)) == pytest.approx(wanted)

    def covered(points, others):
        radii = NearestNeighbors(n_neighbors=3).fit(others).kneighbors()[0][:, -1]
        return (cdist(points, others) <= radii).any(1).mean()

    real, narrow = random.normal(size=(200, 3)), random.normal(0.5, 0.3, size=(300, 3))
    precision, recall = precision_and_recall(torch.from_numpy(real), torch.from_numpy(narrow))
    assert (precision, recall) == pytest.approx((covered(narrow, real), covered(real, narrow)))
    assert precision > 0.9 > 0.3 > recall


@pytest.mark.slow
def test_inception_features_are_torch_fidelitys_when_shrinking(inception_weights):
    pixels = torch.randint(256, (2, 3, 512, 512), dtype=torch.uint8)
    theirs = fidelity_inception.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(inception_weights))
    with torch.autocast("cpu"):
        ours = Inception(inception_weights)(pixels)
    blocks = []
    theirs.Mixed_6d.register_forward_hook(lambda block, inputs, output: blocks.append(output))
    torch.testing.assert_close(ours, theirs(pixels)[0])
    # In TensorFlow's graph, `mixed_6` is the seventh mixed block, and its `conv` branch has the first channels.
    spatial = Inception(inception_weights).with_spatial(pixels)[:, 2048:].view(2, 17, 17, 7)
    torch.testing.assert_close(spatial, blocks[0][:, :7].movedim(1, -1))


@pytest.mark.slow
def test_fid_and_kid_are_torch_fidelitys_also_from_adm_statistics(inception_weights, pictures, tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    for index, path in enumerate(sorted(pictures.rglob("*.png"))):
        Image.open(path).filter(ImageFilter.GaussianBlur(1)).save(other / f"{index}.png")
    theirs = torch_fidelity.calculate_metrics(
        **{"input1": str(other), "input2": str(pictures), "samples_find_deep": True, "cuda": False, "verbose": False},
        **{"fid": True, "kid": True, "kid_subset_size": 12, "feature_extractor_weights_path": str(inception_weights)},
        **{"isc": True, "isc_splits": 1, "prc": True, "feature_layer_prc": "2048"},
        feature_extractor="inception-v3-compat",
        save_cpu_ram=True,
    )
    words = [f"images={other}", f"inception_weights={inception_weights}"]
    ours = evaluate(tmp_path, *words, f"reference={pictures}", f"save_statistics={tmp_path / 'ours.npz'}")
    assert ours["fid"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-3)
    assert ours["inception_score"] == pytest.approx(theirs["inception_score_mean"], rel=1e-5)
    assert (ours["precision"], ours["recall"]) == (theirs["precision"], theirs["recall"])

    saved = np.load(tmp_path / "ours.npz")
    real = np.stack([Image.open(path) for path in sorted(pictures.rglob("*.png"))])
    np.savez_compressed(
        tmp_path / "whole.npz", real, **{name: saved[name] for name in ("mu", "sigma", "mu_s", "sigma_s")}
    )
    from_batch = evaluate(tmp_path, *words, f"reference={tmp_path / 'whole.npz'}")
    for name in ("fid", "sfid", "precision", "recall"):
        assert from_batch[name] == pytest.approx(ours[name])
    assert ours["sfid"] > 0

    np.savez(tmp_path / "adm.npz", mu=saved["mu"], sigma=saved["sigma"], arr_0=np.array([{"never": "read"}]))
    from_file = evaluate(tmp_path, *words, f"reference={tmp_path / 'adm.npz'}")
    assert from_file["fid"] == pytest.approx(ours["fid"])
    assert "kid" not in from_file


def test_inception_weights_cannot_run_code(pictures, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Hostile(), tmp_path / "weights.pth")
    words = [f"images={pictures}", f"reference={pictures}", f"inception_weights={tmp_path / 'weights.pth'}"]
    assert "not safe to load" in refusal(evaluate, tmp_path, *words)
    assert not (tmp_path / "ran").exists()


def test_without_inception_auto_says_so_and_inception_refuses(
    inception_weights, pictures, tiny_dinov2, tmp_path, monkeypatch, capsys
):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(fidelity_inception, "URL_INCEPTION_V3", (tmp_path / "absent.pth").as_uri())
    words = [f"images={pictures}", f"reference={pictures}", *tiny_dinov2]
    assert "inception_weights" in refusal(evaluate, tmp_path, *words, "features=inception")
    score = evaluate(tmp_path, *words, "features=auto")
    assert "fid" not in score
    assert score["fd_dinov2"] == pytest.approx(0, abs=1e-4)
    assert "not FID" in capsys.readouterr().err

    monkeypatch.setattr(fidelity_inception, "URL_INCEPTION_V3", inception_weights.as_uri())
    assert Inception(None).identity == Inception(inception_weights).identity


def test_reference_statistics_are_cached_until_the_data_changes(pictures, tiny_dinov2, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    words = [f"images={pictures / 'ant'}", f"reference={pictures}", *tiny_dinov2]
    first = evaluate(tmp_path, *words, f"save_statistics={tmp_path / 'saved.npz'}")
    (entry,) = cache_folder().glob("statistics-*/*")
    written = entry.stat().st_ino
    assert evaluate(tmp_path, *words) == first
    from_file = evaluate(tmp_path, *words, f"reference={tmp_path / 'saved.npz'}")
    assert from_file["reference_kind"] == "statistics"
    assert from_file["protocol"]["departures"].pop() == "a reference of only 12 images"
    assert {**from_file, **{key: first[key] for key in ("reference", "reference_kind", "reference_hash")}} == first
    assert entry.stat().st_ino == written
    assert "other features" in refusal(
        evaluate, tmp_path, *words, f"reference={tmp_path / 'saved.npz'}", "dinov2_size=14"
    )

    assert evaluate(tmp_path, *words, "dinov2_size=14")["fd_dinov2"] != first["fd_dinov2"]
    Image.new("RGB", (16, 16), "red").save(pictures / "cow" / "0.png")
    assert evaluate(tmp_path, *words)["fd_dinov2"] != first["fd_dinov2"]


@pytest.mark.slow
def test_dinov2_features_are_those_of_its_own_processor(dinov2):
    from transformers import AutoImageProcessor, AutoModel

    pixels = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    inputs = AutoImageProcessor.from_pretrained(dinov2)(pixels, do_resize=False, return_tensors="pt")
    wanted = AutoModel.from_pretrained(dinov2)(**inputs).last_hidden_state[:, 0]
    torch.testing.assert_close(DINOv2(dinov2, 224)(pixels), wanted, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_dinov2_ranks_real_above_blurred_above_noise(shared, dinov2, tmp_path):
    random = np.random.default_rng(0)
    for name in ("reference", "real", "blurred", "noise"):
        (tmp_path / name).mkdir()
    for index, path in enumerate(sorted((shared / "data" / "photos").rglob("*.jpg"))):
        photo = centre_crop(open_image(path), 128)
        noise = Image.fromarray(random.integers(256, size=(128, 128, 3), dtype=np.uint8))
        held_out = {"real": photo, "blurred": photo.filter(ImageFilter.GaussianBlur(3)), "noise": noise}
        for name, picture in (held_out if index % 2 else {"reference": photo}).items():
            picture.save(tmp_path / name / f"{index}.png")
    words = [f"reference={tmp_path / 'reference'}", "features=dinov2", "dinov2_size=112"]
    scores = [evaluate(tmp_path, f"images={tmp_path / name}", *words) for name in ("real", "blurred", "noise")]
    for key in ("fd_dinov2", "kd_dinov2"):
        assert scores[0][key] < scores[1][key] < scores[2][key]


def test_a_batch_that_is_sorted_by_class_keeps_features_of_every_class(tmp_path, tiny_dinov2, monkeypatch):
    monkeypatch.setattr("lightning_diffusion.metrics.scorer.KEPT_FEATURES", 10)
    np.savez(batch := tmp_path / "a.npz", np.repeat(np.uint8([0, 255]), 20 * 8 * 8 * 3).reshape(40, 8, 8, 3))
    evaluate(tmp_path, f"images={batch}", f"reference={batch}", *tiny_dinov2, f"save_statistics={tmp_path / 's.npz'}")
    kept = np.load(tmp_path / "s.npz")["features"]
    assert len(kept) == 10 and 0 < (np.abs(kept - kept[0]).max(1) > 1e-3).sum() < 10
