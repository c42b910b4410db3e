"""Bases as ComfyUI's folders have them: three files, quantised files, all-in-one files and shards."""

import json
import re
import shutil
from pathlib import Path

import diffusers
import gguf
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import load_file, save_file

from lightning_diffusion import FlowFinetuneModule, UserError, load_model
from lightning_diffusion.files.stored_tensors import list_tensors
from lightning_diffusion.models.comfy_files import tensors_of
from lightning_diffusion.models.encoders.autoencoder_file import wan_name
from lightning_diffusion.models.families.registry import FAMILIES, open_family
from lightning_diffusion.models.ldm_names import ldm_state
from tests.recipes.flow_finetune.parts import NAMES, folder_of, ours, stock, train_flow
from tests.running import checkpoint, command, configuration, refusal, series

LAYER = "layers.0.feed_forward.w1"


def saved(tensors, path, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def parts_of(family):
    """The transformer, the text encoder and the VAE under ComfyUI's names."""
    pipeline = stock(family)
    text = {
        re.sub(r"^(model\.)?(language_model\.)?", "model.", name): t
        for name, t in pipeline.text_encoder.state_dict().items()
    }
    text.pop("model.lm_head.weight", None)
    vae, config = pipeline.vae.state_dict(), pipeline.vae.config
    if "z_dim" in config:
        vae = {wan_name(name, config.num_res_blocks, config.get("is_residual")): t for name, t in vae.items()}
    else:
        vae = ldm_state(vae, len(config.block_out_channels))
    if family == "flux2":
        vae = {
            name.replace("post_q", "decoder.post_q").replace("quant_conv", "encoder.quant_conv", name[0] == "q"): t
            for name, t in vae.items()
        }
    return open_family("miniature", family).native_state(pipeline.transformer), text, vae


def without_weights(family, folder):
    return shutil.copytree(folder_of(family), folder, ignore=shutil.ignore_patterns("*.safetensors"))


def write_gguf(tensors, path, kind):
    """Returns the tensors as gguf's own code dequantises them."""
    writer, rounded = gguf.GGUFWriter(path, "test"), {}
    for name, tensor in tensors.items():
        own = kind if tensor.ndim == 2 and tensor.shape[1] % 32 == 0 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(tensor.numpy(), own)
        writer.add_tensor(name, stored, raw_dtype=own)
        rounded[name] = torch.from_numpy(gguf.dequantize(stored, own).copy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return rounded


@pytest.mark.parametrize("family", NAMES)
def test_three_files_draw_the_pipelines_picture_and_need_no_other_weights(family, tmp_path):
    files = [str(saved(part, tmp_path / f"{n}.safetensors")) for n, part in enumerate(parts_of(family))]
    base = str(without_weights(family, tmp_path / "small files"))
    module = FlowFinetuneModule(files[0], text_encoder=files[1], autoencoder=files[2], base_pipeline=base).eval()
    assert torch.equal(ours(module), ours(FlowFinetuneModule(folder_of(family)).eval()))
    assert sorted(module.pretrained_parts()) == [
        "model.autoencoder/vae",
        "model.pretrained/transformer",
        "model.text_encoder/text_encoder",
    ]


@pytest.mark.parametrize("family", NAMES)
def test_a_fine_tuned_transformer_is_one_file_that_diffusers_converts_back(family, captioned, tmp_path):
    run = train_flow(tmp_path / "run", captioned, family, "model.adapter=none", "trainer.max_steps=1")
    command("export", f"checkpoint={run}", "format=single_file", f"out={(out := tmp_path / 'tuned.safetensors')}")
    tensors, mark = load_file(out), {"flux2": "img_attn.qkv", "zimage": "qkv", "krea2": "attn.wq", "qwen21": "gate_up"}
    mark["anima"] = "net.llm_adapter."
    assert any(mark[family] in name for name in tensors)
    convert = SINGLE_FILE_LOADABLE_CLASSES[FAMILIES[family].transformer_class]["checkpoint_mapping_fn"]
    torch.testing.assert_close(convert(tensors), load_model(run).model.state_dict(), rtol=0, atol=0)


def test_wans_names_are_those_that_diffusers_converts_at_full_size():
    with torch.device("meta"):
        names = list(diffusers.AutoencoderKLQwenImage().state_dict())
    assert convert_wan_vae_to_diffusers({wan_name(name, 2, False): name for name in names}) == {n: n for n in names}
    assert (
        wan_name("decoder.up_blocks.1.upsampler.resample.1.bias", 2, True)
        == "decoder.upsamples.1.upsamples.3.resample.1.bias"
    )


def description(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


def quantized(weight, kind):
    """A layer's tensors by role, the header's entry for it, and its largest relative error."""
    if kind.startswith("int8"):
        h4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1.0]]) / 2
        notes = {"format": "int8_tensorwise", "convrot": kind != "int8_plain", "convrot_groupsize": 16}
        turned = (weight.view(-1, 16) @ torch.kron(h4, h4).T).view_as(weight) if notes["convrot"] else weight
        scale = turned.abs().amax(1, keepdim=True) / 127
        tensors = {"weight": (turned / scale).round().to(torch.int8), "weight_scale": scale}
        if kind == "int8_in_header":
            return tensors, notes, 0.01
        return {**tensors, "comfy_quant": description(**notes)}, None, 0.01
    if kind == "fp8_blocks":
        scale = weight.view(len(weight), -1, 32).abs().amax(2, keepdim=True) / 448
        values = (weight.view(len(weight), -1, 32) / scale).view_as(weight)
        return {"weight": values.to(torch.float8_e4m3fn), "scale_weight": scale}, None, 0.04
    scale = weight.abs().max() / 448
    names = ("weight_scale", "input_scale") if kind == "fp8" else ("scale_weight", "scale_input")
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), names[0]: scale, names[1]: torch.ones(())}, None, 0.04


@pytest.mark.parametrize("kind", ["fp8", "fp8_older", "fp8_blocks", "int8", "int8_plain", "int8_in_header"])
def test_a_quantised_fused_layer_is_read_within_its_rounding(kind, tmp_path):
    state, layer = parts_of("zimage")[0], "layers.1.attention.qkv"
    own, notes, limit = quantized(state[f"{layer}.weight"], kind)
    header = notes and {"_quantization_metadata": json.dumps({"layers": {layer: notes}})}
    tensors = {**state, **{f"{layer}.{role}": tensor for role, tensor in own.items()}, "scaled_fp8": torch.empty(0)}
    file = saved(
        {f"model.diffusion_model.{name}": t for name, t in tensors.items()}, tmp_path / "a.safetensors", header
    )
    attention = (
        FlowFinetuneModule(str(file), base_pipeline=folder_of("zimage"), adapter="none").model.layers[1].attention
    )
    found, wanted = (
        torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]),
        state[f"{layer}.weight"],
    )
    assert 0 < (found - wanted).norm() / wanted.norm() < limit
    assert configuration("recipe=flow_finetune", f"model.pretrained={file}")["model"]["quantize"] == "int8"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "BF16", "F16"])
def test_gguf_is_read_as_its_own_library_does(kind, tmp_path):
    state, file = parts_of("zimage")[0], tmp_path / "z_image_turbo-Q4_K_M.gguf"
    rounded = write_gguf({**state, "x_pad_token": state["x_pad_token"][0]}, file, gguf.GGMLQuantizationType[kind])
    module = FlowFinetuneModule(str(file), base_pipeline=folder_of("zimage"), adapter="none")
    for name, tensor in module.family.native_state(module.model).items():
        torch.testing.assert_close(tensor, rounded[name].view_as(tensor), atol=1e-4, rtol=1e-3)
    assert module.family.is_distilled


def test_a_text_encoder_under_llama_cpps_names(tmp_path):
    text, names = parts_of("zimage")[1], gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 64)
    renamed = {names.get_name(name, [".weight"]): tensor for name, tensor in text.items()}
    write_gguf(renamed, tmp_path / "qwen.gguf", gguf.GGMLQuantizationType.F32)
    module = FlowFinetuneModule(folder_of("zimage"), text_encoder=str(tmp_path / "qwen.gguf")).eval()
    assert torch.equal(ours(module), ours(FlowFinetuneModule(folder_of("zimage")).eval()))


@pytest.mark.slow
def test_the_forms_in_which_bases_circulate_give_the_pipelines_loss(captioned, tmp_path):
    (state, text, vae), start = parts_of("zimage"), "text_encoders.qwen3_4b"
    stock("zimage").transformer.save_pretrained(tmp_path / "tuned" / "transformer", max_shard_size="1500KB")
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in state.items()}
    whole = {
        **prefixed,
        **{f"{start}.transformer.{n}": t for n, t in text.items()},
        **{f"vae.{n}": t for n, t in vae.items()},
    }
    stray = {f"{start}.logit_scale": torch.ones(())}
    bases = {
        "bundled": saved({**state, **stray}, tmp_path / "bundled.safetensors"),
        "fp8_text": saved(
            {**prefixed, f"{start}.transformer.model.x.weight_scale": torch.ones(())}, tmp_path / "t.safetensors"
        ),
        "shard": min(tmp_path.glob("tuned/transformer/*-00001-*")),
        "folder": tmp_path / "tuned",
        "inner_folder": tmp_path / "tuned" / "transformer",
    }

    def losses(name, *words):
        return series(
            train_flow(
                tmp_path / name / "run", captioned, "zimage", "trainer.max_steps=1", "data.buckets=false", *words
            )
        )

    wanted = losses("pipeline", f"model.pretrained={folder_of('zimage')}")
    for name, path in bases.items():
        assert losses(name, f"model.pretrained={path}", f"model.base_pipeline={folder_of('zimage')}") == wanted
    file = saved({**whole, **stray}, without_weights("zimage", tmp_path / "all") / "in_one.safetensors")
    assert losses("all", f"model.pretrained={file}") == wanted
    moved = file.parent.rename(tmp_path / "moved") / file.name
    (tmp_path / "all").mkdir()
    (moved.parent / "run").rename(tmp_path / "all" / "run")
    assert len(losses("all", f"model.pretrained={moved}", "trainer.max_steps=2")) == 2
    assert checkpoint(tmp_path / "all" / "run")["config"]["model"]["text_encoder"] == "bundled"


def test_a_wrong_file_is_refused_before_anything_is_encoded(captioned, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_DIFFUSION_CACHE", str(tmp_path / "cache"))
    (state, text, vae), base = parts_of("zimage"), f"model.base_pipeline={folder_of('zimage')}"
    good = f"model.pretrained={saved(state, tmp_path / 'good.safetensors')}"
    cut = tmp_path / "cut.safetensors"
    cut.write_bytes((tmp_path / "good.safetensors").read_bytes()[:-100])
    (tmp_path / "text.gguf").write_text("<html>Please log in</html>")
    nvfp4 = {**state, f"{LAYER}.comfy_quant": description(format="nvfp4")}
    for words, message in [
        (
            [f"model.pretrained={saved({**state, 'extra.weight': torch.ones(1)}, tmp_path / 'a.safetensors')}"],
            "extra.weight is not in",
        ),
        ([f"model.pretrained={saved(nvfp4, tmp_path / 'b.safetensors')}"], f"{LAYER} is nvfp4"),
        (
            [f"model.pretrained={saved(state, tmp_path / 'c-00001-of-00002.safetensors')}"],
            "c-00002-of-00002.safetensors is not",
        ),
        ([f"model.pretrained={cut}"], "cut short"),
        ([good, "model.text_encoder=typo.safetensors"], "typo.safetensors does not exist"),
        ([f"model.pretrained={tmp_path / 'text.gguf'}"], "not a GGUF file"),
        ([good, f"model.text_encoder={saved(vae, tmp_path / 'd.safetensors')}"], "embed_tokens.weight is missing"),
        ([good, f"model.autoencoder={saved(text, tmp_path / 'e.safetensors')}"], "is not an autoencoder like"),
    ]:
        assert message in refusal(train_flow, tmp_path / "run", captioned, "zimage", base, *words)
    assert not list((tmp_path / "cache").glob("encoded*/*"))


def test_kreas_unused_layers_are_left_out(tmp_path):
    state = {**parts_of("krea2")[0], "last.up.weight": torch.ones(2, 2), "last.down.weight": torch.ones(2, 2)}
    module = FlowFinetuneModule(str(saved(state, tmp_path / "a.safetensors")), base_pipeline=folder_of("krea2"))
    assert torch.equal(ours(module.eval()), ours(FlowFinetuneModule(folder_of("krea2")).eval()))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's peak of mapped memory")
def test_a_tensor_is_read_from_a_file_of_a_terabyte_without_mapping_it(tmp_path):
    entries = {"small": ([2], [0, 8]), "huge": ([2**38], [8, 8 + 2**40])}
    header = json.dumps({n: {"dtype": "F32", "shape": shape, "data_offsets": at} for n, (shape, at) in entries.items()})
    with (path := tmp_path / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode() + torch.tensor([1.5, -2]).numpy().tobytes())
        file.truncate(file.tell() + 2**40)
    assert tensors_of(path, "denoiser")["small"].read(True).tolist() == [1.5, -2]
    assert int(re.search(r"VmPeak:\s*(\d+)", Path("/proc/self/status").read_text())[1]) < 2**30
    path.unlink()


def test_every_type_is_read_as_safetensors_reads_it(tmp_path):
    kinds = (torch.float64, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.int64, torch.int8, torch.bool)
    tensors = {f"{kind}{shape}": torch.randn(shape).mul(9).to(kind) for kind in kinds for shape in ((), (0,), (3, 5))}
    listed, metadata = list_tensors(saved(tensors, tmp_path / "a.safetensors", {"a": "b"}))
    assert metadata == {"a": "b"} and listed.keys() == tensors.keys()
    for name, tensor in tensors.items():
        found = listed[name].read(False)
        assert found.dtype == tensor.dtype and torch.equal(found.double(), tensor.double())
    (tmp_path / "b.safetensors").write_bytes((2).to_bytes(8, "little") + b"[]")
    with pytest.raises(UserError, match="as safetensors"):
        list_tensors(tmp_path / "b.safetensors")


def test_the_tokenizer_of_a_downloaded_pipeline_opens_offline(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--z"
    shutil.copytree(folder_of("zimage"), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert open_family("someone/z").tokenizer("sks dog") == stock("zimage").tokenizer("sks dog")


def test_z_image_in_fp16_survives_outputs_past_its_range():
    torch.manual_seed(0)
    module, x = FlowFinetuneModule(family="zimage", adapter="none"), torch.randn(1, 16, 4, 4)
    block, text = module.model.layers[0], torch.randn(5, module.model.config.cap_feat_dim)
    largest = []
    with torch.no_grad():
        for layer, weights, gain in ((block.feed_forward, "w2 w3", 400), (block.attention, "to_v to_out.0", 400)):
            for name in weights.split():
                layer.get_submodule(name).weight.mul_(gain)
            layer.register_forward_hook(lambda _, __, output: largest.append(output.abs().max().item()))
        wanted = module.family.velocity(module.model, x, torch.tensor([0.5]), [text])
        with torch.autocast("cpu", torch.float16):
            found = module.family.velocity(module.model, x, torch.tensor([0.5]), [text])
    assert min(largest) > 65504 and (found - wanted).norm() < 0.01 * wanted.norm(), largest
