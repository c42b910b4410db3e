import numpy as np
import pytest
import torch
from PIL import Image

from tests.recipes.maskdit.parts import scrambled
from tests.running import command, run_model_card, train

MODERN = {"objective": "flow", "rope": True, "swiglu": True, "use_decoder": False, "internal_weight": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "solver"),
    [
        ({"pad_cls_token": True}, "dpmpp_2m"),
        (MODERN, "euler"),
        ({**MODERN, "prediction": "clean", "mix_ffn": True}, "euler"),
    ],
)
def test_the_pipeline_gives_our_samples_without_our_package(tmp_path, settings, solver):
    from diffusers import AutoencoderKL

    AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).save_pretrained(tmp_path / "vae")
    space = {"autoencoder": str(tmp_path / "vae"), "latent_scale": [0.5], "latent_shift": [0.25]}
    module, flow = scrambled(**settings, **space, class_names=list("abcdefghij")).eval(), solver == "euler"
    options = {"steps": 20, "solver": solver, "guidance": 1.5}
    options |= {"mu": 0.5, "internal_guidance": 1.3} if flow else {}
    module.run.config = module.run.config.with_section("sample", options)
    module.exporters()["diffusers"](tmp_path / "out")
    run_model_card(
        tmp_path / "out",
        "generators = [torch.Generator().manual_seed(seed) for seed in (4, 5)]",
        f"options = dict(generator=generators, output_type='latent', internal_guidance={1.3 if flow else 1})",
        "torch.save(pipeline(['e', 5], 20, 1.5, **options).images, 'latents.pt')",
        "pipeline.save_pretrained('again')",
        "assert pipeline.to(torch.bfloat16)([1], 2, output_type='np').images.std() > 0",
    )
    ours = module.generate([4, 5], module.sampling(class_idx="all"))
    torch.testing.assert_close(torch.load(tmp_path / "out" / "latents.pt"), ours, atol=2e-3, rtol=1e-3)
    theirs = np.asarray(Image.open(tmp_path / "out" / "sample.png"), int)
    np.testing.assert_allclose(theirs, module.pictures([0], module.sampling(class_idx=0))[0].permute(1, 2, 0), atol=1)
    assert str(tmp_path) not in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.slow
def test_an_unconditional_model_of_pixels_exports(tmp_path):
    run = train(tmp_path / "run", "data.conditional=false", "sample.solver=dpmpp_2m", "sample.steps=20")
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'out'}")
    command("sample", f"checkpoint={run}", "seeds=0", f"out={tmp_path}")
    run_model_card(tmp_path / "out")
    theirs = np.asarray(Image.open(tmp_path / "out" / "sample.png"), int)
    np.testing.assert_allclose(theirs, Image.open(tmp_path / "000000.png"), atol=1)
    assert "| Training steps | 6 |" in (tmp_path / "out" / "README.md").read_text()
