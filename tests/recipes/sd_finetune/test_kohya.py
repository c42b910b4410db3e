"""What a user of kohya's scripts brings, and expects."""

import json
import shutil

import pytest
import torch
from diffusers import DiffusionPipeline, EDMDPMSolverMultistepScheduler
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lightning_diffusion import SDFinetuneModule, load_model
from lightning_diffusion.models.adapters.lora import adapted_layers, set_strength
from lightning_diffusion.models.families import single_file
from lightning_diffusion.models.pretrained import locate
from lightning_diffusion.planning.weightless import without_weights
from lightning_diffusion.recipes.text_to_image.fine_tuning import trained_networks
from tests.running import as_if_older, assert_same_run, checkpoint, command, refusal, series, train_text

CPU = torch.device("cpu")
LORA = ["model.adapter=lora", "model.rank=4", "model.alpha=2", "optimizer.lr=0.01", "callbacks.ema=null"]
LORA += ["model.targets=kohya", "model.text_targets=kohya", "model.train_text_encoder=true"]


def train(folder, data, *words):
    return train_text("sd_finetune", folder, data, *words)


def latents(module):
    return module.generate([9], module.sampling(prompt="digit seven", steps=4, guidance=3))


def stock_latents(pipeline):
    options = {"num_inference_steps": 4, "guidance_scale": 3, "output_type": "latent"}
    return pipeline("digit seven", generator=torch.Generator().manual_seed(9), **options).images


def assert_near(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4 * wanted.abs().max().item(), rtol=0)


def test_kohyas_targets_are_192_layers_of_sd15_and_72_of_its_text_encoder():
    with without_weights(), torch.device("meta"):
        settings = {"adapter": "lora", "targets": "kohya", "text_targets": "kohya", "train_text_encoder": True}
        module = SDFinetuneModule("stable-diffusion-v1-5/stable-diffusion-v1-5", **settings)
    assert [len(adapted_layers(network)) for network in trained_networks(module).values()] == [192, 72]


@pytest.mark.parametrize("base", ["miniature", "miniature-xl"])
def test_a_long_caption_is_encoded_in_chunks(base):
    long, short, words = SDFinetuneModule(base, max_tokens=42).text, SDFinetuneModule(base).text, ["one", "two", "six"]
    pieces = [" ".join([word] * count) for word, count in zip(words, (14, 14, 3), strict=True)]
    found, parts = long.embed([" ".join(pieces), "two"], CPU), short.embed(pieces, CPU)
    first, second, third = parts["hidden"]
    torch.testing.assert_close(found["hidden"][0], torch.cat([first[:-1], second[1:-1], third[1:]]))
    torch.testing.assert_close(found["hidden"][1, :15], short.embed(["two"], CPU)["hidden"][0, :15])
    assert "pooled" not in parts or torch.allclose(found["pooled"][0], parts["pooled"][0], atol=1e-6)


@pytest.mark.slow
def test_clip_skip_2_leaves_out_the_last_layer_and_has_its_own_cache(captioned, tmp_path):
    pipeline = DiffusionPipeline.from_pretrained(locate("miniature"))
    del pipeline.text_encoder.encoder.layers[-1]
    wanted = pipeline.encode_prompt("six", CPU, 1, False)[0]
    torch.testing.assert_close(SDFinetuneModule(clip_skip=2).text.embed(["six"], CPU)["hidden"], wanted)
    plain, words = train(tmp_path / "plain", captioned), ["model.clip_skip=2", "model.max_tokens=30"]
    assert series(train(tmp_path / "skipping", captioned, words[0])) != series(plain)
    cached, live = (train(tmp_path / on, captioned, *words, f"data.cache_text={on}") for on in ("true", "false"))
    assert series(cached) == pytest.approx(series(live), rel=1e-5)
    assert "SDXL always" in refusal(train, tmp_path / "xl", captioned, "model.pretrained=miniature-xl", words[0])


@pytest.mark.slow
def test_the_text_encoder_has_its_own_rate_under_the_schedule(captioned, tmp_path):
    words = [*LORA, "model.text_encoder_lr=0.001", "schedule.warmup_steps=2", "optimizer.eps=1e-12"]
    state = checkpoint(run := train(tmp_path / "parts", captioned, *words, "trainer.max_steps=1"))["state_dict"]
    for part, rate in (("model.", 0.005), ("text_encoder.", 0.0005)):  # Adam's first step is the rate.
        largest = max(t.abs().max() for name, t in state.items() if name.startswith(part) and "lora_B" in name)
        assert largest == pytest.approx(rate, rel=1e-3)
    assert_same_run(train(run, captioned, *words), train(tmp_path / "whole", captioned, *words))
    assert "needs model.train_text_encoder" in refusal(train, tmp_path / "x", captioned, "model.text_encoder_lr=1e-5")


@pytest.mark.slow
@pytest.mark.parametrize("base", ["miniature", "miniature-xl"])
@pytest.mark.parametrize("format", ["kohya", "diffusers_lora"])
def test_an_imported_lora_draws_what_it_draws_in_diffusers(captioned, tmp_path, base, format):
    run, file = train(tmp_path / "run", captioned, f"model.pretrained={base}", *LORA), tmp_path / "a.safetensors"
    command("export", f"checkpoint={run}", f"format={format}", f"out={file}", "dtype=fp16")
    tensors = load_file(file)
    if format == "kohya":  # As LoCon has it: another rank and alpha for some layers, and not every layer.
        tensors = {name: t for name, t in tensors.items() if "attn1_to_k" not in name}
        for name in [name for name in tensors if name.endswith("attn2_to_v.alpha")]:
            down, up = (name.replace("alpha", f"lora_{half}.weight") for half in ("down", "up"))
            tensors.update({down: tensors[down][:2], up: tensors[up][:, :2].contiguous(), name: torch.tensor(6.0)})
        save_file(tensors, file)
    assert {tensor.dtype for tensor in tensors.values() if tensor.ndim} == {torch.float16}
    command(
        "import", "recipe=sd_finetune", f"source={file}", f"model.pretrained={base}", f"out={tmp_path / 'imported'}"
    )
    for name in [name for name in tensors if name.endswith(".alpha")]:  # diffusers takes one alpha for all layers.
        up = tensors[key := name.replace("alpha", "lora_up.weight")].float()
        tensors[key] = up * tensors.pop(name) / up.shape[1]
    (pipeline := DiffusionPipeline.from_pretrained(locate(base))).load_lora_weights(
        {n: t.float() for n, t in tensors.items()}
    )
    assert_near(latents(module := load_model(tmp_path / "imported")), stock_latents(pipeline))
    assert (module.hparams["rank"], module.hparams["alpha"]) == (4, 2 if format == "kohya" else 4)
    assert ("attn2.to_k" in module.hparams["targets"]) == (format == "kohya")

    set_strength(module, 0.5)
    pipeline.set_adapters(pipeline.get_active_adapters(), 0.5)
    assert_near(latents(module), stock_latents(pipeline))
    for folder, words in (("imported", []), ("new", [f"init_from={file}"])):
        train(tmp_path / folder, captioned, f"model.pretrained={base}", "trainer.max_steps=1", *words)
    assert series(tmp_path / "imported") == series(tmp_path / "new")


@pytest.mark.slow
def test_a_lora_brings_its_clip_skip_and_token_limit_unless_they_are_typed(captioned, tmp_path):
    run = train(tmp_path / "run", captioned, *LORA, "model.clip_skip=2", "model.max_tokens=42")
    command("export", f"checkpoint={run}", "format=kohya", f"out={(file := tmp_path / 'a.safetensors')}")
    command("import", "recipe=sd_finetune", f"source={file}", "model.pretrained=miniature", f"out={tmp_path / 'i'}")
    assert_near(latents(load_model(tmp_path / "i", resolution=32)), latents(load_model(run, resolution=32)))
    for steps in (1, 2):
        words = [*LORA, f"init_from={file}", "model.clip_skip=1", f"trainer.max_steps={steps}"]
        model = checkpoint(train(tmp_path / "new", captioned, *words))["config"]["model"]
        assert (model["clip_skip"], model["max_tokens"]) == (1, 42)
    ours = "export", f"checkpoint={run}", "format=safetensors", f"out={file}2"
    assert "needs its metadata" in refusal(command, *ours, "metadata=false")


def test_a_layer_that_only_sdxls_second_encoder_has_is_adapted(captioned, tmp_path):
    words = [*LORA, "model.pretrained=miniature-xl", "model.text_targets=[q_proj,text_projection]"]
    run, file = train(tmp_path / "run", captioned, *words), tmp_path / "a.safetensors"
    command("export", f"checkpoint={run}", "format=kohya", f"out={file}")
    assert load_file(file)["lora_te2_text_projection.lora_up.weight"].any()
    command("import", "recipe=sd_finetune", f"source={file}", "model.pretrained=miniature-xl", f"out={tmp_path / 'i'}")
    assert_near(latents(load_model(tmp_path / "i", resolution=32)), latents(load_model(run, resolution=32)))


def test_files_that_are_no_plain_lora_of_this_base(captioned, tmp_path):
    name, half = "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn1_to_q", torch.zeros(2, 32)
    pair = {f"{name}.lora_down.weight": half, f"{name}.lora_up.weight": half.T.contiguous()}
    for tensors, message in (
        ({f"{name}.hada_w1_a": half}, "is a LoHa"),
        ({**pair, f"{name}.dora_scale": torch.ones(32, 1)}, "DoRA in kohya's layout"),
        ({f"{name}.lora_down.weight": half}, "lacks one of its two"),
        (
            {**pair, f"{name}.lora_down.weight": torch.zeros(2, 768)},
            "shape (32, 768), and model.pretrained has (32, 32)",
        ),
        ({**pair, f"{name}.alpha": torch.tensor(torch.nan)}, "not finite"),
        ({key.replace("mid_block", "double_blocks"): t for key, t in pair.items()}, "which has no lora_unet_double"),
    ):
        save_file(tensors, file := tmp_path / "a.safetensors")
        assert message in refusal(train, tmp_path / "run", captioned, f"init_from={file}")
    assert "Add model.pretrained=" in refusal(command, "import", "recipe=sd_finetune", f"source={file}", "out=a.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("strength", [1.0, 0.4])
def test_comfyuis_formula_gives_our_dora(captioned, tmp_path, strength):
    run, file = train(tmp_path / "run", captioned, *LORA, "model.adapter=dora"), tmp_path / "a.safetensors"
    command("export", f"checkpoint={run}", "format=comfyui", f"out={file}")
    tensors, pipeline = load_file(file), DiffusionPipeline.from_pretrained(locate("miniature"))
    for prefix, network in (("lora_unet_", pipeline.unet), ("lora_te_text_model_", pipeline.text_encoder)):
        for name, layer in network.named_modules():
            if f"{(key := prefix + name.removeprefix('text_model.').replace('.', '_'))}.alpha" in tensors:
                down, up, alpha, scale = (
                    tensors.pop(f"{key}.{end}") for end in ("lora_down.weight", "lora_up.weight", "alpha", "dora_scale")
                )
                weight = layer.weight.data
                changed = weight + alpha / len(down) * (up.flatten(1) @ down.flatten(1)).view_as(weight)
                weight.lerp_(changed * scale / weight.flatten(1).norm(dim=1).view_as(scale), strength)
    set_strength(module := load_model(run), strength)
    assert not tensors
    assert_near(latents(module), stock_latents(pipeline))


def test_an_export_says_what_its_file_cannot(captioned, tmp_path, capsys):
    run = train(tmp_path / "run", captioned, *LORA, "model.clip_skip=2")

    def said(format):
        capsys.readouterr()
        command(
            "export", f"checkpoint={run}", f"format={format}", f"out={tmp_path / format}.safetensors", "captions=true"
        )
        return capsys.readouterr().err

    assert "none of its UNet layers" in said("diffusers_lora") and "ModelSamplingDiscrete" in said("single_file")
    assert "-2 in ComfyUI" in (kohya := said("kohya")) and "UNet" not in kohya and "Discrete" not in kohya
    notes = safe_open(tmp_path / "kohya.safetensors", "pt").metadata()
    assert notes["modelspec.architecture"] == "stable-diffusion-v1/lora" and notes["ss_clip_skip"] == "2"
    assert json.loads(notes["ss_tag_frequency"])["dataset"]["digit 7"] == 1


# Bases as they circulate.


@pytest.fixture(scope="module")
def tensors(tmp_path_factory):
    def of(base):
        single_file.write(
            DiffusionPipeline.from_pretrained(locate(base)), path := tmp_path_factory.mktemp("file") / "a"
        )
        return {name: tensor for name, tensor in load_file(path).items() if name != "v_pred"}

    return {base: of(base) for base in ("miniature", "miniature-xl")}


def saved(folder, tensors, base="miniature", notes=None):
    save_file(tensors, path := folder / f"{len(list(folder.iterdir()))}.safetensors", notes)
    return [f"model.pretrained={path}", f"model.single_file_config={base}"]


def test_an_edm_model_is_refused(captioned, tensors, tmp_path):
    folder = shutil.copytree(locate("miniature-xl"), tmp_path / "edm")
    EDMDPMSolverMultistepScheduler().save_pretrained(folder / "scheduler")
    file = saved(tmp_path, {**tensors["miniature-xl"], "edm_mean": torch.zeros(4)}, "miniature-xl")
    for words in ([f"model.pretrained={folder}"], file):
        assert "EDM's noise levels" in refusal(train, tmp_path / "run", captioned, *words)


@pytest.mark.slow
def test_a_base_may_be_a_link_to_a_file_without_an_ending_or_give_way_to_a_folder(captioned, tensors, tmp_path):
    save_file(tensors["miniature"], tmp_path / "blob")
    (base := tmp_path / "base.safetensors").symlink_to("blob")
    words, file = [f"model.pretrained={base}", "model.single_file_config=miniature"], tmp_path / "a.safetensors"
    command("export", f"checkpoint={train(tmp_path / 'run', captioned, *LORA)}", "format=kohya", f"out={file}")
    command("import", "recipe=sd_finetune", f"source={file}", *words, f"out={tmp_path / 'i'}")
    assert_near(latents(load_model(tmp_path / "i")), latents(load_model(tmp_path / "i", pretrained="miniature")))


@pytest.mark.slow
def test_single_files_with_old_names_or_without_an_autoencoder_give_the_same_run(captioned, tensors, tmp_path):
    def train(folder, data, *words):  # The recipe's settings would differ between a miniature and a file.
        return train_text("sd_finetune", folder, data, f"model.pretrained={locate('miniature')}", *words)

    whole, wanted = tensors["miniature"], train(tmp_path / "folder", captioned)
    old = {name.replace("transformer.text_model.", "transformer."): tensor for name, tensor in whole.items()}
    assert_same_run(train(tmp_path / "old", captioned, *saved(tmp_path, old)), wanted)
    vae = {name.removeprefix("first_stage_model."): t for name, t in whole.items() if name.startswith("first_stage")}
    bare = saved(tmp_path, {name: t for name, t in whole.items() if not name.startswith("first_stage")})
    assert "has no autoencoder" in refusal(train, tmp_path / "none", captioned, *bare)
    torch.save({"state_dict": {**vae, "loss.logvar": torch.zeros(())}}, tmp_path / "vae.pt")
    folder = f"{locate('miniature')}/vae"
    for place, name in enumerate((folder, tmp_path / "vae.pt", f"{folder}/diffusion_pytorch_model.safetensors")):
        assert_same_run(train(tmp_path / f"run{place}", captioned, *bare, f"model.autoencoder={name}"), wanted)
    other = bare[0].replace("pretrained", "autoencoder")
    assert "not an autoencoder like" in refusal(train, tmp_path / "other", captioned, other)


@pytest.mark.slow
def test_single_files_that_inpaint_state_v_or_have_a_broken_autoencoder(captioned, tensors, tmp_path):
    sd, first = tensors["miniature"], "first_stage_model.encoder.conv_in.weight"
    inpainting = saved(tmp_path, {**sd, "model.diffusion_model.input_blocks.0.0.weight": torch.zeros(32, 9, 3, 3)})
    assert "as inpainting models do" in refusal(train, tmp_path / "run", captioned, *inpainting)
    broken = saved(tmp_path, {**sd, first: sd[first] * torch.nan})
    assert f"autoencoder of {broken[0]} has NaN" in refusal(train, tmp_path / "run", captioned, *broken)
    stated = saved(tmp_path, tensors["miniature-xl"], "miniature-xl", {"modelspec.prediction_type": "v"})
    assert load_model(train(tmp_path / "run", captioned, *stated)).objective.prediction == "v_prediction"


@pytest.mark.slow
def test_a_replacement_autoencoder_gets_the_unets_scale_unless_the_run_is_older(captioned, tmp_path, capsys):
    vae = shutil.copytree(f"{locate('miniature')}/vae", tmp_path / "vae")
    config = json.loads((vae / "config.json").read_text())
    (vae / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if key != "scaling_factor"})
    )
    run = train(tmp_path / "new", captioned, f"model.autoencoder={vae}")
    assert_same_run(run, train(tmp_path / "own", captioned))
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'out'}")
    assert DiffusionPipeline.from_pretrained(tmp_path / "out").vae.config.scaling_factor == 0.8

    old = train(tmp_path / "old", captioned, f"model.autoencoder={vae}", "model.latent_scale_from=autoencoder")
    as_if_older(old, "model.latent_scale_from")
    assert load_model(old).codec.scale == pytest.approx(0.18215)
    later = train(tmp_path / "later", captioned, f"model.autoencoder={vae}", f"init_from={old}")
    assert load_model(later).codec.scale == pytest.approx(0.18215)
    train(old, captioned, f"model.autoencoder={vae}", "trainer.max_steps=5")
    assert load_model(old).codec.scale == pytest.approx(0.18215) and "the UNet expects 0.8" in capsys.readouterr().err
