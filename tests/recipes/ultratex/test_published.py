"""From miniatures in the layouts of upstream's published weights, a mesh and a photo to a GLB."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from safetensors.torch import load_file, save_file

from lightning_diffusion import UltraTexDecoderModule, UltraTexModule
from lightning_diffusion.recipes.ultratex.prompts import Prompts
from tests.recipes.ultratex.parts import train, with_random_adapters
from tests.running import command, refusal

WORDS = ["mesh=box.glb", "reference=photo.png", "steps=2", "texture_size=32", "model.pretrained=miniature"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trimesh.creation.box().export("box.glb")
    (photo := Image.new("RGB", (48, 40), "white")).paste((200, 30, 30), (10, 10, 30, 40))
    photo.save("photo.png")


def publish(backbone, home, decoder=None):
    """Upstream's files have none of our notes."""
    with_random_adapters(UltraTexModule(backbone, rank=2)).exporters()["original"](lora := Path(home, "lora"))
    (lora / "train_args.json").unlink()
    metadata = {"backbone": backbone} if backbone == "qwen21" else None
    save_file(load_file(lora / "dit_lora.safetensors"), lora / "dit_lora.safetensors", metadata)
    if decoder:
        stage = UltraTexDecoderModule(backbone)
        stage.model.decoder.conv_out.bias.data += 0.3
        stage.exporters()["original"](Path(home, decoder))


def front(name, *words):
    command("sample", f"checkpoint={name}", *WORDS, "out=out", *words)
    return np.asarray(Image.open("out/000000_front.png"), int)


def test_the_forks_folder_gives_what_its_three_files_give_by_hand(capsys):
    publish("qwen21", "hub/qwen21", "decoder_step1200.safetensors")
    Path("hub/qwen21/train_args.json").write_text(json.dumps({"resolution": 32}))
    Prompts("qwen21", "miniature").write(text := Path("hub/qwen21/text_cond.safetensors"), [""], torch.device("cpu"))
    save_file({key: -rows for key, rows in load_file(text).items()}, text)
    text.with_suffix(".json").unlink()
    found = front("hub")
    assert "text_cond.safetensors for albedo, at 32 px" in capsys.readouterr().err
    assert trimesh.load_mesh("out/000000.glb").visual.material.baseColorTexture.size == (32, 32)

    importing = "import", "recipe=ultratex", "model.pretrained=miniature", "model.resolution=32"
    command(*importing, "source=hub/qwen21/lora", "out=lora.ckpt")
    command(*importing, "source=hub/qwen21/decoder_step1200.safetensors", "out=decoder.ckpt")
    parts = ["cached_attention=dense", "model.decoder=decoder.ckpt", f"model.text_cache={text}"]
    np.testing.assert_array_equal(front("lora.ckpt", *parts), found)
    assert all((front("lora.ckpt", *parts[:place], *parts[place + 1 :]) != found).any() for place in (1, 2))
    np.testing.assert_array_equal(front("hub/qwen21/lora/dit_lora.safetensors"), found)
    assert (front("hub", "prompt=red wood") != found).any()


def test_a_lone_file_takes_nothing_from_the_folders_beside_it(capsys):
    publish("flux2", "downloads/other", "decoder.pt")
    Path("downloads/other/lora/dit_lora.safetensors").rename("downloads/dit_lora.safetensors")
    front("downloads/dit_lora.safetensors", "model.resolution=32")
    assert "decoder.pt" not in capsys.readouterr().err


def test_an_export_keeps_its_target_and_never_stands_in_for_a_damaged_run(assets):
    train(Path("run"), assets, "data.target=roughness_metallic", "model.adapter=lora", "trainer.max_steps=1")
    command("export", "checkpoint=run", "format=original", "out=run/export")
    command("import", "recipe=ultratex", "model.pretrained=miniature", "source=run/export", "out=imported.ckpt")
    for name in ("run/export", "imported.ckpt"):
        front(name)
        assert b"metallicRoughnessTexture" in Path("out/000000.glb").read_bytes()
    for path in Path("run/checkpoints").glob("*.ckpt"):
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:1000])
    assert "it is cut short" in refusal(front, "run")


def test_modelscopes_folder_has_albedo_and_roughness_with_one_decoder(capsys):
    publish("flux2", "all/flux2", "decoder.pt")
    publish("flux2", "all/flux2_mr")
    publish("flux2", "all/flux1")
    for name, slot in (("all", "baseColorTexture"), ("all/flux2_mr", "metallicRoughnessTexture")):
        front(name, "model.resolution=32")
        assert "decoder.pt" in capsys.readouterr().err and slot.encode() in Path("out/000000.glb").read_bytes()
    assert "FLUX.1" in refusal(front, "all/flux1")
    assert "modelscope download" in refusal(front, "Yibo-Zhang/UltraTex")
    assert "someone/else" in refusal(front, "someone/else")


def test_a_busy_background_is_refused_unless_it_is_wanted():
    publish("flux2", "flux2")
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)).save("photo.png")
    assert "has no plain background" in refusal(front, "flux2", "model.resolution=32")
    assert front("flux2", "model.resolution=32", "cut_out=false").shape == (32, 32, 4)
