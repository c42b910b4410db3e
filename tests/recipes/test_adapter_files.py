"""The adapter files that fine-tuning writes, and those of other trainers that it reads."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lightning_diffusion import FlowFinetuneModule, SDFinetuneModule, load_model
from lightning_diffusion.recipes.text_to_image.fine_tuning import merge
from tests.recipes.flow_finetune.parts import folder_of, ours, stock, train_flow
from tests.running import QUICK, assert_same_run, command, on_two_ranks, refusal, series, train_text

EMBEDDER = "time_guidance_embed.timestep_embedder"
MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
QUERY = "diffusion_model.layers.0.attention.to_q"


def updates_of(module, base):
    """What the module's adapter adds to each weight of the `base` state that it changes."""
    merge(module)
    found = {name: tensor - base[name] for name, tensor in module.model.state_dict().items()}
    return {name.removesuffix(".weight"): update for name, update in found.items() if update.any()}


def imported(tensors, family, folder):
    save_file(tensors, source := folder / "theirs.safetensors")
    base, out = f"model.pretrained={folder_of(family)}", folder / "a.ckpt"
    command("import", "recipe=flow_finetune", f"source={source}", base, f"out={out}")
    return updates_of(load_model(out), stock(family).transformer.state_dict())


def by_comfyuis_rule(tensors, layer):
    own = {name.removeprefix(f"{layer}."): t for name, t in tensors.items() if name.startswith(f"{layer}.")}
    if "lokr_w2" in own:
        return torch.kron(own["lokr_w1"], own["lokr_w2"].flatten(1))
    return torch.kron(own["lokr_w1"], own["lokr_w2_a"] @ own["lokr_w2_b"]) * own["alpha"] / len(own["lokr_w2_b"])


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        (
            "flux2",
            {
                "lora_unet_time_in_in_layer": f"{EMBEDDER}.linear_1",
                "lora_unet_time_in_out_layer": f"{EMBEDDER}.linear_2",
            },
        ),
        ("flux2", {f"lora_unet_{name}_lin": f"{name}.linear" for name in MODULATIONS}),
        ("flux2", {"lora_unet_final_layer_adaLN_modulation_1": "norm_out.linear"}),
        ("flux2", {"lycoris_transformer_blocks_0_attn_to_q": "transformer_blocks.0.attn.to_q"}),
        (
            "zimage",
            {
                "diffusion_model.x_embedder": "all_x_embedder.2-1",
                "diffusion_model.final_layer.linear": "all_final_layer.2-1.linear",
            },
        ),
    ],
)
def test_other_trainers_names_of_outer_layers(family, layers, tmp_path):
    state, tensors, wanted = stock(family).transformer.state_dict(), {}, {}
    for theirs, layer in layers.items():
        rows, columns = state[f"{layer}.weight"].shape
        up, down = torch.randn(rows, 4), torch.randn(4, columns)
        tensors.update({f"{theirs}.lora_up.weight": up, f"{theirs}.lora_down.weight": down})
        wanted[layer] = torch.cat((up @ down).chunk(2)[::-1]) if layer == "norm_out.linear" else up @ down
    torch.testing.assert_close(imported(tensors, family, tmp_path), wanted)


@pytest.mark.parametrize("rows", [6, 4], ids=["blocks within q, k and v", "blocks across them"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_lokr_on_a_fused_layer_is_read_by_comfyuis_rule(rows, is_whole, tmp_path):
    layer = "lora_unet_layers_0_attention_qkv"
    shapes = {"lokr_w2": (288 // rows, 24)} if is_whole else {"lokr_w2_a": (288 // rows, 2), "lokr_w2_b": (2, 24)}
    tensors = {f"{layer}.{role}": torch.randn(shape) for role, shape in {"lokr_w1": (rows, 4), **shapes}.items()}
    tensors[f"{layer}.alpha"] = torch.tensor(0.5)
    wanted = dict(
        zip((f"layers.0.attention.to_{x}" for x in "qkv"), by_comfyuis_rule(tensors, layer).chunk(3), strict=True)
    )
    torch.testing.assert_close(imported(tensors, "zimage", tmp_path), wanted)


@pytest.mark.parametrize("rank", [2, 500])
def test_a_trained_lokr_means_the_same_to_comfyui_and_to_us(rank, captioned, tmp_path):
    keys = ["model.adapter=lokr", f"model.rank={rank}", f"model.alpha={rank / 4}", "model.lokr_factor=4"]
    run = train_flow(tmp_path / "run", captioned, "krea2", *keys, "trainer.max_steps=2")
    (file,), module = run.glob("loras/*"), load_model(run)
    assert (ours(load_model(file)) - ours(module)).abs().max() < 1.5 / 255
    updates = updates_of(module, FlowFinetuneModule(family="krea2", adapter="none").model.state_dict())
    assert len(updates) == sum(name.endswith("lokr_w1") for name in load_file(file)) > 0
    for layer, update in updates.items():
        torch.testing.assert_close(
            by_comfyuis_rule(load_file(file), f"transformer.{layer}"), update, atol=1e-6, rtol=1e-3
        )
    assert "no place for a LoKr" in refusal(
        command, "export", f"checkpoint={run}", "format=diffusers_lora", f"out={tmp_path / 'a'}"
    )


@pytest.mark.slow
def test_a_lokr_of_sdxls_convolutions_and_text_encoders_is_read_back(captioned, tmp_path):
    keys = [
        "model.pretrained=miniature-xl",
        "model.adapter=lokr",
        "model.rank=2",
        "model.alpha=1",
        "callbacks.ema=null",
    ]
    keys += ["model.targets=[to_q,conv1]", "model.train_text_encoder=true"]
    run = train_text("sd_finetune", tmp_path / "run", captioned, *keys)
    (file,), base = run.glob("loras/*"), SDFinetuneModule("miniature-xl").model.state_dict()
    assert any(name.startswith("lora_te2_") for name in load_file(file))
    torch.testing.assert_close(updates_of(load_model(file), base), updates_of(load_model(run), base))
    train_text("sd_finetune", tmp_path / "again", captioned, keys[0], f"init_from={file}", "trainer.max_steps=1")


def test_what_comes_with_a_lora_is_left_out_only_if_its_weights_stay_right(tmp_path, capsys):
    lora = {f"{QUERY}.lora_down.weight": torch.randn(4, 96), f"{QUERY}.lora_up.weight": torch.randn(96, 4)}
    extras = {"bundle_emb.mascot.clip_l": torch.ones(1, 32), "diffusion_model.layers.0.ffn_norm1.diff": torch.zeros(96)}
    assert list(imported({**lora, **extras}, "zimage", tmp_path)) == ["layers.0.attention.to_q"]
    assert "embedding of mascot" in capsys.readouterr().err
    (tmp_path / "a.ckpt").unlink()
    changed = {**lora, "diffusion_model.layers.0.ffn_norm1.diff": torch.ones(96)}
    assert "whole norms or biases" in refusal(imported, changed, "zimage", tmp_path)


@pytest.mark.parametrize(
    ("recipe", "adapter"), [("flow_finetune", "lora"), ("flow_finetune", "dora"), ("sd_finetune", "lora")]
)
def test_each_save_writes_the_default_export(recipe, adapter, captioned, tmp_path):
    keys = [
        f"model.adapter={adapter}",
        "data.resolution=32",
        "save_every=2",
        "keep_checkpoints=1",
        "sample.negative_prompt=digit 7",
    ]
    run = train_text(recipe, tmp_path / "my dog", captioned, *keys)
    first, last = sorted((run / "loras").iterdir())
    assert (first.name, last.name) == ("my dog-00000002.safetensors", "my dog-00000004.safetensors")
    for name, words in (("usual", []), ("named", ["format=comfyui"])):
        command("export", f"checkpoint={run}", f"out={tmp_path / name}.safetensors", *words)
        torch.testing.assert_close(load_file(tmp_path / f"{name}.safetensors"), load_file(last), rtol=0, atol=0)
    assert str(tmp_path).encode() not in last.read_bytes() and b"digit 7" not in last.read_bytes()
    last.unlink()  # as if the run had been killed between the two files
    train_text(recipe, run, captioned, *keys)
    torch.testing.assert_close(load_file(last), load_file(tmp_path / "usual.safetensors"), rtol=0, atol=0)
    earlier = last.read_bytes()
    shutil.rmtree(run / "checkpoints")
    train_text(recipe, run, captioned, *keys, "seed=1")
    assert (run / "attempt-1" / "loras" / last.name).read_bytes() == earlier != last.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["model.adapter=dora model.dropout=0.3", "model.adapter=lokr"])
def test_sharded_ranks_write_the_file_of_one_process_and_a_run_resumes_exactly(adapter, captioned, tmp_path):
    keys = [*adapter.split(), "data.resolution=32", "model.rank=4", "eval_every=4", "callbacks.previews.at_start=true"]
    one = train_text("flow_finetune", tmp_path / "one", captioned, *keys)
    train_text(
        "flow_finetune",
        tmp_path / "parts",
        captioned,
        *keys,
        "trainer.max_steps=2",
        "schedule.total_steps=4",
        "eval_every=0",
    )
    assert_same_run(one, train_text("flow_finetune", tmp_path / "parts", captioned, *keys))
    two = ["trainer.devices=2", "data.batch_size=2", "trainer.strategy=fsdp", f"run_dir={tmp_path / 'two'}"]
    on_two_ranks("train", "recipe=flow_finetune", *QUICK, f"data.root={captioned}", *keys, *two)
    assert series(tmp_path / "two") == pytest.approx(series(one), rel=1e-4)
    files = [load_file(next(run.glob("loras/*"))) for run in (one, tmp_path / "two")]
    torch.testing.assert_close(*files, atol=2e-3, rtol=0)
