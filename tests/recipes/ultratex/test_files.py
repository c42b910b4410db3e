"""LoRA and decoder files of the original and of diffusers."""

import json

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lightning_diffusion import load_model
from lightning_diffusion.config.build import build
from lightning_diffusion.models.adapters.lora import adapted_layers
from lightning_diffusion.models.encoders.autoencoder import Decoder
from lightning_diffusion.models.pretrained import locate
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.recipes.ultratex import UltraTexModule, fused_lora
from lightning_diffusion.recipes.ultratex.backbones import BACKBONES as KINDS
from lightning_diffusion.recipes.ultratex.decoder.files import original_state
from lightning_diffusion.training.weights import trainable_parameters
from tests.recipes.ultratex.parts import BACKBONES, example, module_of, real_autoencoder, with_random_adapters
from tests.recipes.ultratex.test_backbones import TIME, stock
from tests.running import command, configuration, refusal

PIPELINES = {"qwen21": "QwenImage21Pipeline", "krea2": "Krea2Pipeline", "flux2": "Flux2KleinPipeline"}


def adapted(backbone, **settings):
    return with_random_adapters(module_of(backbone, adapter="lora", rank=4, alpha=2, **settings))


def updates(network):
    return {name: layer.get_delta_weight(*layer.lora_A) for name, layer in adapted_layers(network).items()}


def import_(source, out, *words):
    command("import", "recipe=ultratex", f"source={source}", f"out={out}", "model.pretrained=miniature", *words)
    return load_model(out)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_fresh_lora_changes_nothing(backbone):
    plain, fresh = module_of(backbone), module_of(backbone, adapter="lora")
    target, given = example(plain)
    torch.testing.assert_close(plain.velocity(target, TIME, given), fresh.velocity(target, TIME, given))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["original", "diffusers_lora"])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_exporting_and_importing_keeps_every_update(backbone, format, tmp_path):
    module = adapted(backbone, block_indices=[2, 0], keep_ratio=0.5)
    module.exporters()[format](tmp_path / "checkpoint-700")
    again = import_(tmp_path / "checkpoint-700", tmp_path / "a.ckpt")
    assert (again.hparams["block_indices"], again.hparams["keep_ratio"], again.progress.step) == ([0, 2], 0.5, 700)
    torch.testing.assert_close(updates(again.model), updates(module.model))


@pytest.mark.parametrize("backbone", BACKBONES)
def test_diffusers_loads_our_export_whole(backbone, tmp_path):
    module, network, pipeline = adapted(backbone), stock(backbone), getattr(diffusers, PIPELINES[backbone])
    module.exporters()["diffusers_lora"](tmp_path)
    state = pipeline.lora_state_dict(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    pipeline.load_lora_into_transformer(state, network)
    torch.testing.assert_close(updates(network), updates(module.model.transformer))


# For one block of each kind: the original's name, the input width, and the rows of each diffusers module in it.
THEIRS = {
    "qwen21": {
        **{f"transformer_blocks.1.attn.{n}": (128, {f"attn.{n}": 128}) for n in ("to_q", "to_k", "to_v", "to_out.0")},
        "transformer_blocks.1.img_mlp.out": (256, {"img_mlp.out": 128}),
        "transformer_blocks.1.img_mlp.gate_up": (128, {"img_mlp.gate_layer": 256, "img_mlp.proj": 256}),
    },
    "krea2": {
        **{f"blocks.1.attn.w{n}": (128, {f"attn.to_{n}": rows}) for n, rows in (("q", 128), ("k", 64), ("v", 64))},
        "blocks.1.attn.wo": (128, {"attn.to_out.0": 128}),
        "blocks.1.attn.gate": (128, {"attn.to_gate": 128}),
        **{f"blocks.1.mlp.{n}": (128, {f"ff.{n}": 256}) for n in ("gate", "up")},
        "blocks.1.mlp.down": (256, {"ff.down": 128}),
    },
    "flux2": {
        "double_blocks.0.img_attn.qkv": (128, {f"attn.to_{n}": 128 for n in "qkv"}),
        "double_blocks.0.txt_attn.qkv": (128, {f"attn.add_{n}_proj": 128 for n in "qkv"}),
        "double_blocks.0.img_attn.proj": (128, {"attn.to_out.0": 128}),
        "double_blocks.0.txt_attn.proj": (128, {"attn.to_add_out": 128}),
        "single_blocks.1.linear1": (128, {"attn.to_qkv_mlp_proj": 896}),
        "single_blocks.1.linear2": (384, {"attn.to_out": 128}),
    },
}


def their_file(backbone):
    torch.manual_seed(0)
    return {
        f"base_model.model.{name}.lora_{letter}.default.weight": torch.randn(shape)
        for name, (width, parts) in THEIRS[backbone].items()
        for letter, shape in (("A", (4, width)), ("B", (sum(parts.values()), 4)))
    }


@pytest.mark.parametrize("backbone", BACKBONES)
def test_the_original_s_file_is_split_scaled_and_written_back(backbone, tmp_path):
    save_file(theirs := their_file(backbone), tmp_path / "dit_lora.safetensors")
    (tmp_path / "train_args.json").write_text('{"lora_alpha": 8}')
    module = import_(tmp_path / "dit_lora.safetensors", tmp_path / "a.ckpt")
    wanted = {}
    for name, (_, parts) in THEIRS[backbone].items():
        down, up = (theirs[f"base_model.model.{name}.lora_{letter}.default.weight"] for letter in "AB")
        block = f"{'single_' * name.startswith('single')}transformer_blocks.{name.split('.')[1]}"
        wanted.update(zip((f"{block}.{part}" for part in parts), (2 * up @ down).split([*parts.values()]), strict=True))
    torch.testing.assert_close(updates(module.model.transformer), wanted)
    assert module.hparams["published_sampling"] and module.side == 2048

    command("export", f"checkpoint={tmp_path / 'a.ckpt'}", "format=original", f"out={tmp_path / 'back'}")
    back = load_file(tmp_path / "back" / "dit_lora.safetensors")
    torch.testing.assert_close(back, {k: t * (2 if "lora_B" in k else 1) for k, t in theirs.items()}, atol=0, rtol=0)
    with safe_open(tmp_path / "back" / "dit_lora.safetensors", "pt") as file:
        assert file.metadata().items() >= {"backbone": backbone, "lora_rank": "4"}.items()
    assert json.loads((tmp_path / "back" / "train_args.json").read_text())["lora_alpha"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {k: v for k, v in t.items() if "gate_up.lora_B" not in k}, "gate_up.lora_B is missing"),
        (lambda t: {k.replace("blocks.1.", "blocks.7."): v for k, v in t.items()}, "is missing"),
        (lambda t: {**t, "base_model.model.img_in.lora_A.default.weight": torch.ones(4, 64)}, "img_in is not a target"),
        (lambda t: {k: v[:-2].clone() if "gate_up.lora_B" in k else v for k, v in t.items()}, "has shape"),
        (lambda t: {**t, "lora_unet.alpha": torch.ones(())}, "not an UltraTex LoRA"),
    ],
)
def test_importing_is_strict(tmp_path, change, cause):
    save_file(change(their_file("qwen21")), tmp_path / "lora.safetensors")
    assert cause in refusal(import_, tmp_path / "lora.safetensors", tmp_path / "a.ckpt")
    assert not (tmp_path / "a.ckpt").exists()


KLEIN_9B = {"num_layers": 8, "num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "modules", "width", "fused", "rows"),
    [
        ("qwen21", 32 * 6, 4096, "transformer_blocks.31.img_mlp.gate_up", 6 * 4096),
        ("krea2", 28 * 8, 12 * 2560, "blocks.27.attn.wk", 12 * 128),
        ("flux2", 8 * 4 + 24 * 2, 12288, "double_blocks.7.txt_attn.qkv", 3 * 4096),
    ],
)
def test_the_experiments_adapt_the_full_size_architectures(tmp_path, backbone, modules, width, fused, rows):
    cls = getattr(diffusers, KINDS[backbone].family.transformer_class)
    settings = configuration(f"experiment=ultratex_{backbone}")["model"]
    assert (settings["pretrained"], settings["keep_ratio"], settings["rank"]) == (
        KINDS[backbone].family.published,
        0.2,
        64,
    )
    with without_weights(), torch.device("meta"):
        cls(**({**KLEIN_9B, "guidance_embeds": False} if backbone == "flux2" else {})).save_config(
            tmp_path / "transformer"
        )
        settings["autoencoder"] = locate(settings["pretrained"])
        module = build({**settings, "pretrained": str(tmp_path), "resolution": 2048}, UltraTexModule, "model")
    pairs = fused_lora.original_pairs(module.model, None)
    assert (len(pairs), module.prompts.width, pairs[fused][1].shape) == (modules, width, (rows, 64))
    assert all("lora_" in name and "text_fusion" not in name for name in trainable_parameters(module))
    assert 7e9 < sum(parameter.numel() for parameter in module.parameters()) < 14e9


def test_decoder_names_agree_with_diffusers_converters():
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint, convert_wan_vae_to_diffusers

    decoder = Decoder(real_autoencoder("krea2"))
    torch.testing.assert_close(convert_wan_vae_to_diffusers(original_state(decoder)), dict(decoder.state_dict()))
    decoder = Decoder(vae := real_autoencoder("flux2"))
    theirs = {name if name.startswith("post_") else f"decoder.{name}": t for name, t in original_state(decoder).items()}
    torch.testing.assert_close(convert_ldm_vae_checkpoint(theirs, vae.config), dict(decoder.state_dict()))
