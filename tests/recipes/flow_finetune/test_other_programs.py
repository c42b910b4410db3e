"""Files of other programs, which once gave wrong results without a word."""

import pytest
import torch
from diffusers import Flux2Transformer2DModel
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_diffusion import load_model
from lightning_diffusion.models.adapters.lora import adapted_layers
from tests.awkward import picture
from tests.running import command, series, train_text

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["peft file", "peft folder", "rslora", "save_lora_adapter", "header"])
def test_an_alpha_outside_the_tensors_counts(kind, bases, tmp_path):
    network, source = (
        Flux2Transformer2DModel.from_pretrained(bases("flux2"), subfolder="transformer"),
        tmp_path / "lora",
    )
    config = LoraConfig(
        r=4, lora_alpha=16, target_modules=["to_q"], init_lora_weights=False, use_rslora=kind == "rslora"
    )
    if kind in ("save_lora_adapter", "header"):
        network.add_adapter(config)
        network.save_lora_adapter(source)
    else:
        get_peft_model(network, config).save_pretrained(source)
    if kind == "header":
        save_file(get_peft_model_state_dict(network), source := tmp_path / "header.safetensors", {"lora_alpha": "16"})
    elif kind == "peft file":
        source /= "adapter_model.safetensors"
    command(
        "import",
        "recipe=flow_finetune",
        f"source={source}",
        f"model.pretrained={bases('flux2')}",
        f"out={tmp_path}/a.ckpt",
    )
    found, wanted = (
        {name: layer.get_delta_weight("default") for name, layer in adapted_layers(one).items()}
        for one in (load_model(tmp_path / "a.ckpt").model, network)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
def test_masks_mean_what_they_do_in_kohyas_scripts(tmp_path):
    def loss(name, *lines):
        subset = ["[[datasets]]", "resolution = 64", "[[datasets.subsets]]", *lines]
        (tmp_path / f"{name}.toml").write_text("\n".join(subset))
        return series(
            train_text("flow_finetune", tmp_path / f"run-{name}", tmp_path / f"{name}.toml", "trainer.max_steps=1")
        )

    image = Image.open(picture(tmp_path / "opaque" / "a.png", 0, "a dog", side=64))
    image.putalpha(127)
    image.save(picture(tmp_path / "alpha" / "a.png", 0, "a dog"))
    for name, colour in {"grey": (127, 127, 127), "red": (127, 0, 0)}.items():
        Image.new("RGB", (64, 64), colour).save(picture(tmp_path / name / "a.png", 0))
    grey, red = (loss(name, "image_dir = 'opaque'", f"conditioning_data_dir = '{name}'") for name in ("grey", "red"))
    assert grey == red == loss("alpha", "image_dir = 'alpha'", "alpha_mask = true")


def test_a_lora_over_a_bf16_base_is_merged_in_fp32(bases, captioned, tmp_path):
    words = [f"model.pretrained={bases('flux2')}", "data.resolution=64", "data.num_workers=0", "model.targets=[to_v]"]
    run = train_text("flow_finetune", tmp_path / "run", captioned, *words, "trainer.max_steps=2")
    command("export", f"checkpoint={run}", "format=diffusers", "dtype=fp32", f"out={tmp_path / 'merged'}")
    module, wanted = load_model(run), load_file(bases("flux2") / WEIGHTS)
    assert module.half_base
    for name, layer in adapted_layers(module.model).items():
        wanted[f"{name}.weight"] = wanted[f"{name}.weight"] + layer.get_delta_weight("default").detach()
    torch.testing.assert_close(load_file(tmp_path / "merged" / WEIGHTS), wanted, atol=1e-7, rtol=0)
