"""Other trainers' configurations, converted to job files."""

import math
import shutil

import pytest
import yaml

from tests.running import checkpoint, command, refusal

KOHYA = """
[model_arguments]
pretrained_model_name_or_path = "miniature"
clip_skip = 1
[dataset_arguments]
train_data_dir = 'pics'
resolution = "32,32"
shuffle_caption = true
keep_tokens = 1
color_aug = false
caption_dropout_rate = 0.1
[network]
network_module = "networks.lora"
network_dim = 8
network_args = ["rank_dropout=0.1", "conv_dim=4"]
[training]
output_dir = 'out\\loras'
output_name = "dog"
optimizer_type = "Prodigy"
optimizer_args = ["d_coef=2", "betas=0.9,0.99", "decouple=True"]
learning_rate = 1
lr_scheduler = "cosine_with_restarts"
lr_scheduler_num_cycles = 2
lr_warmup_steps = 1
max_train_steps = 1600
max_train_epochs = 1
train_batch_size = 4
save_every_n_epochs = 1
xformers = true
multires_noise_iterations = 6
huggingface_token = "hf_secret"
"""
AI_TOOLKIT = """
job: extension
config:
  name: dog
  process:
    - type: sd_trainer
      training_folder: output
      trigger_word: ohwx
      network: {type: lokr, linear: 16, lokr_factor: 4}
      datasets:
        - {folder_path: pics, resolution: [32, 64], caption_dropout_rate: 0.05, num_repeats: 2}
        - {folder_path: "class 'x'", resolution: [32, 64], is_reg: true, poi: face}
      train: {batch_size: 2, steps: 2, optimizer: adamw, lr: 2e-4, ema_config: {use_ema: true, ema_decay: 0.9}}
      model: {name_or_path: miniature, arch: "flux2_klein_4b", quantize: true}
      sample:
        sample_every: 2
        width: 64
        height: 32
        sample_steps: 2
        seed: 42
        walk_seed: true
        samples: [{prompt: "[trigger] with a sign that says ${x}"}, {prompt: a cat, guidance_scale: 1}]
"""


@pytest.fixture
def convert(captioned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(captioned, "pics")

    def converted(name, text, *words):
        (tmp_path / name).write_text(text, "utf-8")
        command("import", f"source={name}", "out=job.yaml", "overwrite=true", *words)
        return yaml.safe_load((tmp_path / "job.yaml").read_bytes())

    return converted


def test_a_kohya_file_keeps_its_defaults_lists_the_rest_and_trains(convert, tmp_path, capsys):
    assert convert("a.toml", KOHYA) == {
        **{"recipe": "sd_finetune", "model.pretrained": "miniature", "run_dir": "out/loras/dog", "data.root": "pics"},
        **{"data.resolution": 32, "data.buckets": False, "data.batch_size": 4, "data.shuffle_tags": True},
        **{"data.keep_tokens": 1, "condition_dropout": 0.1, "model.adapter": "lora", "model.rank": 8, "model.alpha": 1},
        **{"model.targets": "kohya", "model.text_targets": "kohya", "model.train_text_encoder": True},
        **{"model.dropout": 0.1, "optimizer": "prodigy", "optimizer.lr": 1, "optimizer.d_coef": 2},
        **{"optimizer.betas": [0.9, 0.99], "optimizer.decouple": True, "schedule.shape": "cosine"},
        **{"schedule.cycles": 2, "schedule.warmup_steps": 1, "trainer.max_epochs": 1, "save_every_epochs": 1},
        "trainer.gradient_clip_val": 1,
    }
    said = capsys.readouterr().err
    assert "carried over:\n  huggingface_token\n  multires_noise_iterations\n  network_args.conv_dim\nThese" in said
    assert "hf_secret" not in said + (tmp_path / "job.yaml").read_text()
    command("train", "job.yaml", "eval_every=0")
    assert [path.name for path in tmp_path.glob("out/loras/dog/loras/*")] == ["dog-00000003.safetensors"]


def test_musubi_tuners_file_leaves_the_dataset_file_in_charge(convert, tmp_path):
    (tmp_path / "data.toml").write_text("[[datasets]]\nresolution = 64\nbatch_size = 2\nimage_directory = 'pics'")
    lines = ["dit = 'z.safetensors'", "vae = 'ae.safetensors'", "text_encoder = 'q.safetensors'", "fp8_base = true"]
    lines += ["dataset_config = 'data.toml'", "train_batch_size = 8", "network_module = 'networks.lora_zimage'"]
    job = convert("a.toml", "\n".join([*lines, "timestep_sampling = 'shift'", "discrete_flow_shift = 2.0"]))
    assert job["recipe"] == "flow_finetune" and job["model.mu"] == pytest.approx(math.log(2), abs=1e-4)
    assert [job[f"model.{key}"] for key in ("text_encoder", "autoencoder", "quantize")] == [
        "q.safetensors",
        "ae.safetensors",
        "int8",
    ]
    assert [key for key in job if key.startswith("data.")] == ["data.root"]
    with (tmp_path / "data.toml").open("a") as file:
        file.write("\n[[datasets]]\nimage_directory = 'pics'")
    convert("a.toml", "\n".join([*lines, "caption_extension = '.tags'"]))
    assert all(
        f"#   {key}: " in (tmp_path / "job.yaml").read_text() for key in ("train_batch_size", "caption_extension")
    )


@pytest.mark.slow
def test_an_ai_toolkit_file_with_two_datasets_trains(convert, tmp_path, capsys):
    shutil.copytree("pics", "class 'x'/inner")
    convert("a.yaml", AI_TOOLKIT)
    assert "carried over:\n  datasets[1].poi\nThese" in capsys.readouterr().err
    command("train", "job.yaml")
    saved = checkpoint(tmp_path / "runs" / "dog")
    config = saved["config"]
    assert "12 class pictures" in saved["identity"]["data.root"]
    assert (config["optimizer"]["lr"], config["callbacks"]["ema"]["decay"], config["model"]["quantize"]) == (
        2e-4,
        0.9,
        "int8",
    )
    assert config["sample"]["prompts"] == [
        {"prompt": "ohwx with a sign that says ${x}", "seed": 42},
        {"prompt": "a cat", "guidance": 1, "seed": 43},
    ]
    assert any(name.endswith("lokr_w2") for name in saved["state_dict"])


def test_references_training_adapters_and_times_are_carried_over(convert, tmp_path):
    editing = AI_TOOLKIT.replace("num_repeats: 2", "control_path: before").replace(
        "steps: 2,", "timestep_type: linear,"
    )
    job = convert("a.yaml", editing.replace("quantize: true", "assistant_lora_path: a/b/c.safetensors"))
    assert (job["model.training_adapter"], job["model.time_distribution"]) == ("a/b/c.safetensors", "uniform")
    assert "before" in (tmp_path / "job-dataset.toml").read_text()
    musubi = 'dit = "krea/Krea-2-Raw"\ntimestep_sampling = "shift"\ndiscrete_flow_shift = 3.0\nmin_timestep = 200'
    job = convert("a.toml", f'{musubi}\nnetwork_module = "networks.lora_krea2"\nbase_weights = ["d.safetensors"]')
    assert (job["model.mu"], job["model.time_range"]) == (1.0986, [0.2, 1])
    assert job["model.training_adapter"].endswith("d.safetensors")


def test_mistakes(convert, tmp_path):
    flux = AI_TOOLKIT.replace('arch: "flux2_klein_4b"', "is_flux: true")
    assert "trains flux, which is not supported" in refusal(convert, "a.yaml", flux)
    assert convert("a.yaml", flux, "model.pretrained=krea/Krea-2-Raw")["model.pretrained"] == "krea/Krea-2-Raw"
    assert "is for ai-toolkit" in refusal(command, "train", "a.yaml")
    assert "network_dim = 'many' is not valid" in refusal(convert, "a.toml", KOHYA.replace("dim = 8", "dim = 'many'"))
    assert "is a dataset file" in refusal(convert, "a.toml", "[[datasets]]")
    assert "not ai-toolkit's" in refusal(convert, "a.yaml", "- 1")
    (tmp_path / "job.yaml").write_text("seed: 1  # my own")
    assert "already exists" in refusal(convert, "a.toml", KOHYA)
