"""The unconditional DDPM against diffusers' pipelines, on the real CIFAR-10 model where the values matter."""

import pytest
import torch
from diffusers import DDIMPipeline, DDPMPipeline

from lightning_diffusion import DDPMFinetuneModule, load_model
from lightning_diffusion.models.pretrained import locate
from tests.conftest import hub_model
from tests.running import command, refusal, train_text


@pytest.fixture(scope="module")
def cifar10():
    return hub_model("google/ddpm-cifar10-32", "config.json", "diffusion_pytorch_model.safetensors")


def assert_stock_ddim_agrees(module, stock):
    pipeline = DDIMPipeline(stock.unet, stock.scheduler)
    wanted = pipeline(generator=torch.Generator().manual_seed(3), num_inference_steps=5, output_type="np").images[0]
    found = module.pictures([3], module.sampling(steps=5, spacing="leading"))[0].permute(1, 2, 0) / 255
    assert wanted.std() > 0.05
    torch.testing.assert_close(found, torch.from_numpy(wanted), atol=0.6 / 255, rtol=0)


@pytest.mark.slow
def test_an_imported_pipeline_draws_its_own_picture(cifar10, tmp_path):
    command("import", "recipe=ddpm_finetune", f"source={cifar10}", f"out={tmp_path / 'a.ckpt'}")
    assert_stock_ddim_agrees(load_model(tmp_path / "a.ckpt"), DDPMPipeline.from_pretrained(cifar10))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_the_stock_pipeline_loads_an_export_of_the_real_model(cifar10, photos, tmp_path, adapter):
    words = f"model.pretrained={cifar10}", f"model.adapter={adapter}", "trainer.max_steps=2", "callbacks.previews=null"
    run = train_text("ddpm_finetune", tmp_path / "run", photos, *words, "trainer.precision=32")
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'out'}")
    stock, base = DDPMPipeline.from_pretrained(tmp_path / "out"), DDPMPipeline.from_pretrained(cifar10)
    assert not torch.equal(stock.unet.mid_block.resnets[0].conv1.weight, base.unet.mid_block.resnets[0].conv1.weight)
    assert stock.scheduler.config.variance_type == "fixed_large"
    assert stock(num_inference_steps=2).images[0].size == (32, 32)
    assert_stock_ddim_agrees(load_model(run), stock)


def test_guidance_and_other_pipelines_are_refused(photos, tmp_path):
    words = "ddpm_finetune", tmp_path / "run", photos
    assert "no condition" in refusal(train_text, *words, "sample.guidance=2")
    assert "StableDiffusionPipeline" in refusal(train_text, *words, f"model.pretrained={locate('miniature')}")


def test_a_seed_gives_the_pipelines_picture_under_v_prediction():
    module = DDPMFinetuneModule().eval()
    assert_stock_ddim_agrees(module, DDPMPipeline.from_pretrained(module.base.source))
