import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from diffusers import DDIMScheduler, DiffusionPipeline, UNet2DConditionModel
from PIL import Image
from safetensors.torch import save_file

from lightning_diffusion import LatentUNetData, LatentUNetModule, load_model
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.models.encoders.text import AnyTextEncoder
from lightning_diffusion.models.pretrained import locate
from tests.conftest import hub_model
from tests.running import assert_same_run, checkpoint, command, configuration, refusal, run_model_card, train_text

MINIATURE = ["model.autoencoder=miniature", "model.text_encoder=miniature", "data.resolution=16"]


def train(folder, data, *words):
    return train_text("latent_unet", folder, data, *words)


def prepare(source, out, *words):
    command("prepare", "recipe=latent_unet", f"source={source}", f"out={out}", *MINIATURE, *words)
    return out


@pytest.mark.slow
def test_a_prepared_set_gives_the_run_of_its_pictures_without_them(captioned, tmp_path):
    words, source = ["data.buckets=true", "data.flip=true"], shutil.copytree(captioned, tmp_path / "source")
    out = prepare(source, tmp_path / "out", *words)
    assert str(tmp_path) not in (out / "encoded.json").read_text()
    shutil.rmtree(source)
    words += ["eval_every=4", "data.val_size=2"]
    assert_same_run(train(tmp_path / "prepared", out, *words), train(tmp_path / "raw", captioned, *words))
    assert "cannot act on encoded" in refusal(train, tmp_path / "no", out, "data.shuffle_tags=true")
    assert "prepared at 16" in refusal(train, tmp_path / "no", out, "data.resolution=32")


def test_prepare_takes_in_edits_but_does_not_replace_another_set(captioned, photos, tmp_path, capsys):
    source = shutil.copytree(captioned, tmp_path / "source")
    assert "data.val_size does nothing here" in refusal(prepare, source, tmp_path / "out", "data.val_size=2")
    out = prepare(source, tmp_path / "out")
    assert "12 training and 0 validation" in capsys.readouterr().err
    (source / "00.png").unlink()
    before = (prepare(source, out) / "encoded.json").read_text()
    assert "has changed" in capsys.readouterr().err
    assert "none of the pictures" in refusal(prepare, photos, out, "data.default_caption=an animal")
    assert (out / "encoded.json").read_text() == before


@pytest.mark.slow
def test_evaluate_crops_the_reference_to_the_size_asked_for(captioned, tiny_dinov2, tmp_path):
    run, out = train(tmp_path / "run", captioned), tmp_path / "score.json"
    command("evaluate", f"checkpoint={run}", "seeds=0-1", "width=32", "height=32", f"out={out}", *tiny_dinov2)
    assert json.loads(out.read_text())["resolution"] == 32


@pytest.mark.slow
def test_an_unfinished_set_is_refused_and_then_finished(captioned, tmp_path, capsys):
    out = prepare(captioned, tmp_path / "out")
    next(out.glob("encoded/*")).unlink()
    (out / "encoded.json").unlink()
    assert "Run `prepare` again" in refusal(train, tmp_path / "run", out)
    capsys.readouterr()
    prepare(captioned, out)
    assert re.search("Encoded (12 pictures and 0|0 pictures and 13) captions", capsys.readouterr().err)
    pack = next(path for path in out.glob("encoded/*") if b'"moments"' in path.read_bytes())
    data = bytearray(pack.read_bytes())
    data[data.index(b'"data_offsets"')] ^= 1
    pack.write_bytes(data)
    assert "`prepare` again mends it" in refusal(
        train, tmp_path / "damaged", out, "trainer.max_steps=12", "eval_every=1"
    )
    prepare(captioned, out)
    assert re.search("Encoded (1 pictures and 0|0 pictures and 1) captions", capsys.readouterr().err)
    assert "cannot mirror" in refusal(train, tmp_path / "run", out, "data.flip=true")


@pytest.fixture
def supplied(tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "supplied"
    folder.mkdir()
    np.save(folder / "latents.npy", random.normal(size=(20, 4, 4, 6)).astype(np.float16))
    torch.save(torch.randn(20, 5, 8), folder / "embeddings.pt")
    save_file({"null": torch.full((1, 5, 8), 7.0)}, folder / "null_embedding.safetensors")
    return folder


@pytest.mark.slow
def test_supplied_arrays_are_used_as_they_are(supplied, tmp_path):
    batch = LatentUNetData(supplied, caption_dropout=0.1).splits[0].batch(BatchPlan([3] * 10_000, list(range(10_000))))
    np.testing.assert_array_equal(batch["latents"][0], np.load(supplied / "latents.npy")[3])
    assert (batch["hidden"] == 7).all((1, 2)).sum() == pytest.approx(1000, abs=100)

    run = train(tmp_path / "run", supplied, "eval_every=4", "data.num_workers=1")
    assert (load_model(run).null_embedding == 7).all()
    words = ["sample", f"checkpoint={run}", f"out={tmp_path / 'out'}", "seeds=0"]
    assert "decode=false" in refusal(command, *words)
    assert "embeddings=" in refusal(command, *words, "decode=false", "prompt=a")
    command(*words, "decode=false", f"embeddings={supplied / 'embeddings.pt'}")
    assert np.load(tmp_path / "out" / "000000.npy").shape == (4, 4, 6)

    np.save(supplied / "null_embedding.npy", np.zeros((4, 8)))
    assert "null_embedding has shape (4, 8)" in refusal(train, tmp_path / "no", supplied)


def test_zero_terminal_snr_needs_v_prediction(captioned, tmp_path):
    assert "v_prediction" in refusal(train, tmp_path, captioned, "model.prediction_type=epsilon")
    module = load_model(train(tmp_path, captioned))
    assert module.objective.alpha_bars[-1] == 0
    assert checkpoint(tmp_path)["config"]["model"]["scheduler"]["rescale_betas_zero_snr"]


def test_the_average_copies_the_weights_until_it_starts(captioned, tmp_path):
    run = train(tmp_path, captioned, "callbacks.ema.start_step=3", "callbacks.ema.warmup=false", "save_every=1")
    during, after = (checkpoint(run, f"step-0000000{step}.ckpt") for step in (3, 4))
    torch.testing.assert_close(during["ema"], during["state_dict"], rtol=0, atol=0)
    name = "model.conv_in.weight"
    torch.testing.assert_close(after["ema"][name], 0.99 * during["ema"][name] + 0.01 * after["state_dict"][name])


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*steps_offset")
def test_with_clip_the_export_is_a_pipeline_that_draws_our_picture(captioned, tmp_path):
    run = train(tmp_path / "run", captioned)
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'pipeline'}")
    command("sample", f"checkpoint={run}", f"out={tmp_path}", "seeds=5", "prompt=digit 7", "steps=4")
    options = {"num_inference_steps": 4, "guidance_scale": 3, "guidance_rescale": 0.7}
    pipeline = DiffusionPipeline.from_pretrained(tmp_path / "pipeline")
    theirs = pipeline("digit 7", generator=torch.Generator().manual_seed(5), **options).images[0]
    np.testing.assert_allclose(np.asarray(theirs, int), Image.open(tmp_path / "000005.png"), atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["T5", "Bert", "CLIP"])
def test_each_kind_of_text_encoder(captioned, tiny_autoencoder, tmp_path, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate("miniature"), subfolder="tokenizer")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    vocabulary = {"vocab_size": len(tokenizer)}
    model = {
        "T5": lambda: transformers.T5Model(
            transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, **vocabulary)
        ),
        "Bert": lambda: transformers.BertModel(transformers.BertConfig(**small, **vocabulary)),
        "CLIP": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config={**small, **vocabulary}, vision_config=small)
        ),
    }[kind]().eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "text")
    alone = tokenizer(["digit seven"], return_tensors="pt")
    wanted = {"T5": "encoder", "CLIP": "text_model"}.get(kind)
    wanted = (getattr(model, wanted) if wanted else model)(**alone).last_hidden_state
    hidden = AnyTextEncoder(str(tmp_path / "text"), 9).embed(["digit seven"], torch.device("cpu"))["hidden"]
    assert hidden.shape == (1, 9, 8)
    torch.testing.assert_close(hidden[:, : wanted.shape[1]], wanted)

    run = train(
        tmp_path / "run", captioned, f"model.text_encoder={tmp_path / 'text'}", f"model.autoencoder={tiny_autoencoder}"
    )
    command("export", f"checkpoint={run}", "format=diffusers", f"out={tmp_path / 'parts'}")
    unet = UNet2DConditionModel.from_pretrained(tmp_path / "parts", subfolder="unet")
    torch.testing.assert_close(unet.state_dict(), load_model(run).model.state_dict())
    assert DDIMScheduler.from_pretrained(tmp_path / "parts", subfolder="scheduler").alphas_cumprod[-1] == 0
    run_model_card(tmp_path / "parts")
    command("sample", f"checkpoint={run}", f"out={tmp_path}", "seeds=0", "prompt=your prompt")
    theirs = np.asarray(Image.open(tmp_path / "parts" / "sample.png"), int)
    np.testing.assert_allclose(theirs, Image.open(tmp_path / "000000.png"), atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_text_encoders_put_related_captions_closer(name):
    encoder = AnyTextEncoder(hub_model(name, "config.json", "model.safetensors"), 8)
    apple, pear, tank = encoder.embed(["A red apple.", "A green pear.", "An army tank."], torch.device("cpu"))[
        "hidden"
    ].sum(1)
    assert torch.cosine_similarity(apple, pear, 0) > torch.cosine_similarity(apple, tank, 0)


def test_the_originals_settings():
    config = configuration("experiment=latent_unet_original")
    assert (config["seed"], config["trainer"]["max_steps"], config["save_every"]) == (42, 5_060_000, 10_120)
    assert (config["callbacks"]["ema"]["start_step"], config["data"]["caption_dropout"]) == (25_300, 0.1)
    settings = {key: config["model"][key] for key in ("widths", "depth", "heads")}
    with torch.device("meta"):
        unet = LatentUNetModule(4, 768, 256, 8, **settings).model
    assert unet.config.cross_attention_dim == 768
    assert sum(parameter.numel() for parameter in unet.parameters()) > 100e6
