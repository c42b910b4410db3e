"""Exports in stock diffusers, and other programs' files in ours."""

import json
import re

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lightning_diffusion import FlowFinetuneModule, load_model
from lightning_diffusion.commands.plan import Planner
from lightning_diffusion.config.compose import compose
from lightning_diffusion.models.adapters.lora import adapted_layers
from lightning_diffusion.models.adapters.writing import diffusers_lora
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.recipes.text_to_image.fine_tuning import trained_networks
from tests.recipes.flow_finetune.parts import NAMES, assert_same_picture, draw, folder_of, ours, stock, train_flow
from tests.running import assert_same_run, checkpoint, command, refusal


@pytest.fixture(scope="module")
def runs(captioned, tmp_path_factory):
    folders = {}

    def run(family, adapter="lora"):
        if (family, adapter) not in folders:
            words = ["optimizer.lr=3e-3"] if adapter == "none" else ["model.alpha=10", "optimizer.lr=1e-2"]
            words.append(f"model.adapter={adapter}")
            folders[family, adapter] = train_flow(tmp_path_factory.mktemp("run"), captioned, family, *words)
        return folders[family, adapter]

    return run


def exported(run, out, *words):
    command("export", f"checkpoint={run}", f"out={out}", *words)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "adapter", "format"),
    [
        *((family, "lora", format) for family in NAMES for format in ("diffusers_lora", "diffusers")),
        *(("flux2", "dora", format) for format in ("diffusers_lora", "diffusers")),
        ("zimage", "none", "diffusers"),
        ("anima", "lora", "comfyui"),
    ],
)
def test_stock_diffusers_draws_our_picture(runs, tmp_path, family, adapter, format):
    out = tmp_path / ("out.safetensors" if format == "comfyui" else "out")
    out, pipeline = exported(run := runs(family, adapter), out, f"format={format}"), stock(family)
    wanted = ours(load_model(run))
    assert (draw(pipeline, family) - wanted).abs().max() > 0.03  # Training has changed it.
    if format == "diffusers":
        pipeline = stock(family, out)
    else:
        pipeline.load_lora_weights(out)
    assert_same_picture(wanted, draw(pipeline, family))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        *(("flux2_klein_lora", 5 * 12 + 20 * 2), ("zimage_lora", 30 * 7), ("krea2_lora", 28 * 8)),
        *(("qwen21_lora", 32 * 7), ("anima_lora", 28 * 10)),
    ],
)
def test_names_and_shapes_hold_at_full_size(name, layers):
    with without_weights():
        module = Planner(compose("train", [f"experiment={name}"]), "h100").module({})
        with torch.device("meta"):
            plain = type(module.model).from_config(module.model.config)
    tensors, rank = diffusers_lora(trained_networks(module), lambda part, layer: layer)[0], module.hparams["rank"]
    assert len(tensors) == 2 * layers
    for key, tensor in tensors.items():
        layer, half = re.fullmatch(r"transformer\.(.+)\.lora_([AB])\.weight", key).groups()
        rows, columns = plain.get_submodule(layer).weight.shape
        assert tensor.shape == ((rank, columns) if half == "A" else (rows, rank))
    assert module.model.config.get("in_channels") in (module.codec.autoencoder.token_width, module.latent_geometry[0])


def native_state(family, state):
    """Matrices under the authors' names, fused as they have them."""
    names, fused = FlowFinetuneModule(family=family).family, {}
    for name, tensor in state.items():
        native, place = names.native_name(name)
        fused.setdefault(native, {})[place] = tensor
    return {name: torch.cat([parts[place] for place in sorted(parts)]) for name, parts in fused.items()}


@pytest.mark.parametrize("family", NAMES)
def test_diffusers_converts_our_native_names_back(family):
    module = FlowFinetuneModule(family=family)
    state = {name: layer.base_layer.weight for name, layer in adapted_layers(module.model).items()}
    native = {f"{name}.weight": tensor for name, tensor in native_state(family, state).items()}
    assert len(native) < len(state) or family in ("krea2", "anima")
    assert not any(re.search(r"to_q\b|gate_layer" if family != "qwen21" else "gate_layer", name) for name in native)
    back = SINGLE_FILE_LOADABLE_CLASSES[type(module.model).__name__]["checkpoint_mapping_fn"](checkpoint=native)
    torch.testing.assert_close(back, {f"{name}.weight": tensor for name, tensor in state.items()}, atol=0, rtol=0)


def musubi_lora(family, path):
    """Rank 2 and alpha 1 on fused layers. Returns what it adds to each of diffusers' weights."""
    module, random, tensors, changes = FlowFinetuneModule(family=family), torch.Generator().manual_seed(0), {}, {}
    weights = {name: layer.base_layer.weight for name, layer in adapted_layers(module.model).items()}
    for name, weight in native_state(family, weights).items():
        down, up = (0.3 * torch.randn(shape, generator=random) for shape in ((2, weight.shape[1]), (len(weight), 2)))
        key, changes[f"{name}.weight"] = f"lora_unet_{name.replace('.', '_')}", 0.5 * up @ down
        tensors.update({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up, f"{key}.alpha": torch.tensor(1)})
    save_file(tensors, path)
    return SINGLE_FILE_LOADABLE_CLASSES[type(module.model).__name__]["checkpoint_mapping_fn"](checkpoint=changes)


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
def test_a_lora_under_the_authors_names_is_imported(family, tmp_path):
    changes, words = (
        musubi_lora(family, tmp_path / "a.safetensors"),
        ["model.pretrained=miniature", f"model.family={family}"],
    )
    command(
        "import", "recipe=flow_finetune", f"source={tmp_path / 'a.safetensors'}", f"out={tmp_path / 'a.ckpt'}", *words
    )
    module = load_model(tmp_path / "a.ckpt")
    assert (module.hparams["rank"], module.hparams["alpha"]) == (2, 1)
    found = {
        f"{name}.weight": layer.get_delta_weight("default") for name, layer in adapted_layers(module.model).items()
    }
    torch.testing.assert_close(found, changes)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_a_run_starts_from_its_own_export_and_resumes_without_it(runs, captioned, tmp_path, adapter):
    file = exported(runs("flux2", adapter), tmp_path / "a.safetensors", "format=diffusers_lora")
    words = ["train", "recipe=flow_finetune", f"data.root={captioned}", "data.resolution=32", "data.batch_size=2"]
    words += ["eval_every=0", "log_every=1", "schedule.shape=constant"]
    command(*words, f"init_from={file}", f"run_dir={tmp_path / 'none'}", "trainer.max_steps=0")
    assert_same_picture(ours(load_model(tmp_path / "none")), ours(load_model(runs("flux2", adapter))).float())
    assert "Leave model.rank out" in refusal(
        command, *words, f"init_from={file}", "model.rank=8", f"run_dir={tmp_path / 'x'}"
    )
    for folder, steps in (("whole", 2), ("parts", 1)):
        command(*words, f"init_from={file}", f"run_dir={tmp_path / folder}", f"trainer.max_steps={steps}")
    file.unlink()
    command(*words, f"run_dir={tmp_path / 'parts'}", "trainer.max_steps=2")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_an_export_in_16_bits_names_its_base_resolution_and_tags(runs, tmp_path):
    full = load_file(exported(runs("flux2"), tmp_path / "a.safetensors", "format=comfyui", "metadata=false"))
    half = exported(runs("flux2"), tmp_path / "b.safetensors", "format=diffusers_lora", "dtype=bf16", "captions=true")
    torch.testing.assert_close(
        load_file(half), {name: tensor.bfloat16() for name, tensor in full.items()}, atol=0, rtol=0
    )
    notes, tags = safe_open(half, "pt").metadata(), checkpoint(runs("flux2"))["notes"]["tags"]
    assert (notes["ss_sd_model_name"], notes["ss_base_model_version"], notes["ss_resolution"]) == (
        "miniature",
        "flux2",
        "(32, 32)",
    )
    assert json.loads(notes["ss_tag_frequency"]) == {"dataset": tags}
    assert (tags['a "quoted"'], tags["tagged; one"], tags["café 猫"], len(tags)) == (1, 1, 1, 13)
    assert not any(key.startswith("ss_") for key in safe_open(tmp_path / "a.safetensors", "pt").metadata())


@pytest.mark.slow
@pytest.mark.parametrize("family", NAMES)
def test_a_single_file_beside_a_base_is_the_same_model(family, tmp_path):
    state, base = stock(family).transformer.state_dict(), folder_of(family)
    if family == "qwen21":
        state = {f"model.diffusion_model.{name}": tensor for name, tensor in native_state(family, state).items()}
    save_file(state, file := tmp_path / "one.safetensors")
    module = FlowFinetuneModule(str(file), base_pipeline=base, quantize="int8").eval()
    assert module.hparams["family"] == family
    assert torch.equal(ours(module), ours(FlowFinetuneModule(base, quantize="int8").eval()))


@pytest.mark.slow
def test_a_run_on_a_single_file_is_sampled_on_a_folder(captioned, tmp_path):
    save_file(stock("flux2").transformer.state_dict(), file := tmp_path / "one.safetensors")
    words = [f"model.pretrained={file}", f"model.base_pipeline={folder_of('flux2')}", "trainer.max_steps=1"]
    run = train_flow(tmp_path / "run", captioned, "flux2", *words)
    assert torch.equal(ours(load_model(run, pretrained=folder_of("flux2"))), ours(load_model(run)))


def test_mistaken_bases(runs, captioned, tmp_path):
    def refused(*words):
        return refusal(train_flow, tmp_path / "run", captioned, "flux2", *words)

    state, base = stock("flux2").transformer.state_dict(), f"model.base_pipeline={folder_of('flux2')}"
    save_file({name: t for name, t in state.items() if name != "proj_out.weight"}, tmp_path / "part.safetensors")
    lora = exported(runs("flux2"), tmp_path / "lora.safetensors", "format=diffusers_lora")
    assert "does not exist" in refused(f"model.pretrained={tmp_path / 'absent.safetensors'}")
    assert "proj_out.weight is missing" in refused(f"model.pretrained={tmp_path / 'part.safetensors'}", base)
    assert "give it as init_from=" in refused(f"model.pretrained={lora}")
    assert "is of the family krea2" in refused(f"model.pretrained={folder_of('krea2')}")
    assert "StableDiffusionXLPipeline, not FLUX.2" in refused("model.pretrained=miniature-xl")
    assert "not a LoRA for model.pretrained" in refused("model.family=zimage", f"init_from={lora}")
    assert "is not one" in refused(base)
