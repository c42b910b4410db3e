"""Every tensor of the original's reference outputs, at the tolerances that come with them."""

import argparse

import numpy as np
import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file

from lightning_diffusion import EMA, MaskDiTData, MaskDiTModule, MaskDiTSampling, load_model
from lightning_diffusion.checkpoint.format import AtomicCheckpointIO
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.diffusion.guidance import combine
from lightning_diffusion.diffusion.noise_levels import noise_levels
from lightning_diffusion.models.encoders.autoencoder import sample_moments
from lightning_diffusion.recipes.maskdit.layers import position_table
from lightning_diffusion.recipes.maskdit.masking import kept_tokens, scheduled_ratio
from tests.running import command

HEADS = ["model.heads=2", "model.decoder_heads=3"]


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "maskdit"


@pytest.fixture(scope="module")
def expected(folder):
    return load_file(folder / "expected.safetensors")


@pytest.fixture(scope="module")
def original(folder):
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(folder / "0000003.pt", weights_only=True)


@pytest.fixture(scope="module")
def imported(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("imported") / "model.ckpt"
    command("import", "recipe=maskdit", f"source={folder / '0000003.pt'}", f"out={out}", *HEADS)
    return out


def close(actual, wanted, tolerance=2e-5):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance)


def test_position_tables(original):
    close(position_table(4, 32), original["model"]["model.pos_embed"], 1e-7)
    close(position_table(4, 24), original["model"]["model.decoder_pos_embed"], 1e-7)


def test_denoiser_layer_by_layer(imported, expected):
    module = load_model(imported)
    network, seen = module.model, {}
    layers = {
        "t_emb": network.t_embedder,
        "patch_emb": network.x_embedder,
        "block0": network.blocks[0],
        "encoder": network.blocks[-1],
        "bridge": network.decoder_layer,
        "decoder": network.decoder_blocks[-1],
        "F": network,
    }
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    inputs = expected["denoise.x"], expected["denoise.sigma"], expected["labels"]
    close(module(*inputs), expected["denoise.out"])
    close(seen, {name: expected[f"denoise.{name}"] for name in layers})
    close(load_model(imported, "model")(*inputs), expected["denoise.out_model"])


def test_guidance(imported, expected):
    module, inputs = load_model(imported), (expected["cfg.x"], torch.full((4,), 1.3))
    close(combine(module(*inputs, expected["labels"]), module(*inputs, torch.full((4,), -1)), 1.5), expected["cfg.out"])


def loss_case(module, tensors, case, common):
    """Check a case's outputs and gradient norm, and leave its gradients in the module."""
    sigma, noise, keep = (tensors.get(f"{case}.{name}") for name in ("sigma", "noise", "ids_keep"))
    clean, labels = common["x0"], common["labels"]
    module.train()
    close(module(clean + sigma.view(-1, 1, 1, 1) * noise, sigma, labels, keep), tensors[f"{case}.denoised"])
    terms = module.loss_terms(clean, labels, sigma, noise, keep)
    close(terms, {name: tensors[f"{case}.{name}"] for name in ("loss", "dsm", "mae") if f"{case}.{name}" in tensors})
    if keep is not None:
        close(torch.ones(4, 16).scatter(1, keep, 0.0), tensors[f"{case}.mask"])
    terms["loss"].mean().backward()
    close(torch.cat([p.grad.flatten() for p in module.parameters()]).norm(), tensors[f"{case}.grad_norm"])


@pytest.mark.parametrize(("case", "ratio"), [("masked", 0.5), ("masked30", 0.3), ("unmasked", 0)])
def test_loss_and_gradients(imported, expected, original, case, ratio):
    module = load_model(imported, "model")
    loss_case(module, expected, case, expected)
    assert kept_tokens(16, ratio) == (expected[f"{case}.ids_keep"].shape[1] if ratio else 16)
    gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
    norms = [gradients.get(name, torch.zeros(1)).norm() for name in original["model"]]
    close(torch.stack(norms), expected[f"{case}.grad_norm_per_key"])
    for key in expected:
        if key.startswith(f"{case}.grad."):
            close(gradients[key.removeprefix(f"{case}.grad.")], expected[key])


def test_resumed_optimizer_and_ema_step(imported, expected, tmp_path):
    module = load_model(imported, "model").train()
    inputs = [expected[key] for key in ("x0", "labels", "masked.sigma", "masked.noise", "masked.ids_keep")]
    module.loss = lambda batch: module.loss_terms(*inputs)
    ema = EMA(decay=0.9999, warmup=False)
    Trainer(
        accelerator="cpu",
        max_steps=4,
        callbacks=[ema],
        plugins=[AtomicCheckpointIO()],
        logger=False,
        enable_checkpointing=False,
        default_root_dir=tmp_path,
    ).fit(module, datamodule=MaskDiTData(batch_size=4), ckpt_path=imported)
    results = {"model": module.state_dict(), "ema": ema.average}
    keys = [key for key in expected if key.startswith("step.")]
    assert len(keys) == 6
    for key in keys:
        _, which, name = key.split(".", 2)
        close(results[which][name], expected[key], 5e-7)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("sample.edm", {}),
        ("sample.edm_cfg", {"guidance": 1.5}),
        ("sample.edm_churn", {"churn": 2}),
        ("ablation.euler_vp_vp_vp", {}),
        ("ablation.euler_ve_ve_none", {}),
        ("ablation.euler_iddpm_linear_none", {}),
        ("ablation.heun_edm_linear_vp", {}),
        ("ablation.heun_vp_vp_vp_churn", {"churn": 2}),
    ],
)
def test_samplers(imported, expected, key, options):
    if key.startswith("ablation."):
        parts = key.removeprefix("ablation.").split("_")
        options = {**options, **dict(zip(("solver", "discretization", "schedule", "scaling"), parts, strict=False))}
    noise = iter(expected["sample.churn_noise"])
    with torch.no_grad():
        result = load_model(imported).run_sampler(
            expected["sample.latents"], expected["labels"], noise.__next__, MaskDiTSampling(steps=6, **options)
        )
    close(result, expected[key], 2e-4)


@pytest.mark.parametrize("name", ["edm", "ve", "vp", "iddpm"])
def test_noise_levels(expected, name):
    np.testing.assert_allclose(noise_levels(name, 6), expected[f"grid.{name}"], rtol=1e-3 if name == "iddpm" else 1e-9)


@pytest.mark.parametrize(("case", "words"), [("random", []), ("fixed", ["class_idx=4", "guidance=1.5", "churn=2"])])
def test_generation_from_the_command_line(imported, expected, tmp_path, case, words):
    seeds = expected[f"generate.{case}.seeds"].tolist()
    common = [f"seeds={seeds}", "steps=6", "decode=false", "batch_size=3", "trainer.accelerator=cpu"]
    command("sample", f"checkpoint={imported}", f"out={tmp_path}", *common, *words)
    results = np.stack([np.load(tmp_path / f"{seed:06d}.npy") for seed in seeds])
    close(torch.from_numpy(results).double(), expected[f"generate.{case}.final"].double(), 2e-4)

    module = load_model(imported)
    _, noise, labels = zip(
        *(module._draw(s, module.sampling(class_idx=4 if words else None)) for s in seeds), strict=True
    )
    close(torch.stack(noise), expected[f"generate.{case}.initial"], 1e-6)
    assert list(labels) == expected[f"generate.{case}.labels"].tolist()


@pytest.mark.parametrize("name", ["constant", "linear", "exp", *(f"cosine{power}" for power in range(2, 7))])
def test_mask_schedules(expected, name):
    ratios = [scheduled_ratio(name, progress, 0.5, 0.1) for progress in expected["schedule.u"].tolist()]
    np.testing.assert_allclose(ratios, expected[f"schedule.{name}"], atol=1e-12)


def test_latents_from_moments(imported, expected):
    latents = load_model(imported).codec.normalize(sample_moments(expected["latent.moments"], expected["latent.noise"]))
    torch.testing.assert_close(latents, expected["latent.z"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", ["lmdb", "wds"])
def test_datasets(folder, expected, layout):
    source = open_dataset(folder / layout).train
    assert len(source) == 16
    np.testing.assert_array_equal(source.read_many(range(16)), expected["data.moments"])
    np.testing.assert_array_equal(source.labels, expected["data.labels"])
    assert source.mirrored


@pytest.mark.parametrize("variant", ["cls", "cls_direct", "no_mae", "no_decoder", "unconditional"])
def test_variants_through_import(folder, expected, tmp_path, variant):
    tensors, prefix = load_file(folder / "variants.safetensors"), f"{variant}.weights."
    weights = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    torch.save({"ema": {f"_orig_mod.{name}": tensor for name, tensor in weights.items()}}, tmp_path / "theirs.pt")
    words = [f"source={tmp_path / 'theirs.pt'}", f"out={tmp_path / 'ours'}", "model.heads=2", "model.decoder_heads=2"]
    command("import", "recipe=maskdit", *words)
    module = load_model(tmp_path / "ours")
    close(module(expected["denoise.x"], expected["denoise.sigma"], expected["labels"]), tensors[f"{variant}.eval_out"])
    loss_case(module, tensors, variant, expected)
    fresh = MaskDiTModule(**module.hparams).state_dict()
    for name in (name for name in weights if name.endswith("pos_embed")):
        close(fresh[name], weights[name], 1e-7)
