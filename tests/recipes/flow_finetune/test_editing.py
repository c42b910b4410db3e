"""Editing with reference images, against the stock pipelines and on pairs in each layout."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion import FlowFinetuneData, FlowFinetuneModule, load_model
from lightning_diffusion.data.captioned.pair_audit import misalignment
from lightning_diffusion.data.stream import BatchPlan
from lightning_diffusion.models.families.registry import open_family
from lightning_diffusion.recipes.text_to_image.flow_finetune import editing
from tests.awkward import editing_pairs, texture
from tests.recipes.flow_finetune.parts import assert_same_picture, stock, train_flow
from tests.running import command, planned, refusal, series, train_text

EDITORS = ["flux2", "qwen21"]
PROMPT = "the digit seven , red"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texture(1, (150, 70)).save("wide.png")
    texture(2, (66, 100)).save("tall.png")


def stock_edit(pipeline, family, names, guidance, **options):
    options |= {
        "flux2": {"guidance_scale": guidance, "max_sequence_length": 16},
        "qwen21": {"true_cfg_scale": guidance, "negative_prompt": "", "output_resolution": 96},
    }[family]
    images, seeded = list(map(Image.open, names)), torch.Generator().manual_seed(9)
    result = pipeline(prompt=PROMPT, image=images, generator=seeded, num_inference_steps=3, output_type="pt", **options)
    return result.images[0, :3].permute(1, 2, 0)


def our_edit(module, names, guidance):
    side = {"flux2": 1024, "qwen21": 96}[module.family.key]
    sampling = module.sampling(prompt=PROMPT, reference=names, steps=3, guidance=guidance, reference_resolution=side)
    return module.pictures([9], sampling)[0].permute(1, 2, 0) / 255


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [1.0, 3.0])
@pytest.mark.parametrize("names", [["wide.png"], ["wide.png", "tall.png"]])
@pytest.mark.parametrize("family", EDITORS)
def test_our_sampler_draws_the_pipelines_edit_at_its_size(family, names, guidance):
    module, pipeline = FlowFinetuneModule(family=family).eval(), stock(family)
    for options in [{"use_kv_cache": True}, {"use_kv_cache": False}] if family == "qwen21" else [{}]:
        assert_same_picture(our_edit(module, names, guidance), stock_edit(pipeline, family, names, guidance, **options))


@pytest.mark.parametrize("family", EDITORS)
def test_the_order_of_references_matters(family):
    module = FlowFinetuneModule(family=family).eval()
    orders = ["wide.png", "tall.png"], ["tall.png", "wide.png"]
    one, other = (module.generate([0], module.sampling(reference=o, width=64, height=64, steps=1)) for o in orders)
    assert (one - other).abs().max() > 1e-3


def opened(family, root="pairs/after", **options):
    data = FlowFinetuneData(root, **{"reference_root": "pairs/before", "resolution": 64, "val_size": 0, **options})
    data.suit(open_family("miniature", family))
    return data


def first_batch(data, module, index=0, key=0):
    data.encode_for(module, torch.device("cpu"))
    return data.splits[0].batch(BatchPlan([index], [key]))


@pytest.mark.parametrize("family", EDITORS)
@torch.no_grad()
def test_a_training_batch_gives_the_stock_transformers_velocity(family):
    for folder in ("after", "before"):
        Path("pairs", folder).mkdir(parents=True)
    texture(3, (96, 64)).save("pairs/after/a.png")
    Path("pairs/after/a.txt").write_text(PROMPT)
    shutil.copy("wide.png", "pairs/before/a_2.png")
    shutil.copy("tall.png", "pairs/before/a_10.png")
    pipeline, calls = stock(family), []
    pipeline.transformer.register_forward_hook(lambda _, a, given, out: calls.append((given, out[0])), with_kwargs=True)
    uncached = {"use_kv_cache": False} if family == "qwen21" else {}
    stock_edit(pipeline, family, ["wide.png", "tall.png"], 1.0, width=96, height=64, **uncached)
    given, output = calls[1]
    own = slice(24) if family == "flux2" else slice(-24, None)
    module = FlowFinetuneModule(family=family)
    data = opened(family, fixed_size=(96, 64), reference_resolution={"flux2": 1024, "qwen21": 96}[family])
    x = given["hidden_states"][:, own].transpose(1, 2).unflatten(2, (4, 6))
    found = module(x, given["timestep"], module.condition(first_batch(data, module).tensors))
    torch.testing.assert_close(found.flatten(2).transpose(1, 2), output[:, own], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", EDITORS)
def test_the_exported_lora_gives_our_edit_in_the_stock_pipeline(family):
    editing_pairs(Path("pairs"))
    words = "data.reference_root=pairs/before", "data.flip=true", "condition_dropout=0.5", "data.val_size=2"
    run = train_flow(Path("run"), "pairs/after", family, *words, "eval_every=4")
    command("export", f"checkpoint={run}", "out=lora.safetensors")
    pipeline, names = stock(family), ["wide.png", "tall.png"]
    before = stock_edit(pipeline, family, names, 3.0)
    pipeline.load_lora_weights("lora.safetensors")
    wanted = stock_edit(pipeline, family, names, 3.0)
    assert (wanted - before).abs().max() > 4 / 255
    assert_same_picture(our_edit(load_model(run), names, 3.0), wanted)
    # A row for each of two previews, of the reference, the result and the truth.
    assert Image.open(run / "previews" / "edits-00000004.png").size == (3 * 36 + 4, 2 * 36 + 4)
    assert series(run, "val/edit_error")[4] > 0

    assert "reference=" in refusal(command, "sample", "checkpoint=lora.safetensors", "prompt=red")
    assert "prompt=" in refusal(command, "sample", "checkpoint=lora.safetensors", "reference=wide.png")
    shutil.copy("tall.png", "it's, tall.png")
    command("sample", f"checkpoint={run}", 'reference=[wide.png,"it\'s, tall.png"]', "prompt=red", "seeds=0")
    assert str(Path.cwd()) not in Image.open("samples/000000.png").info["settings"]
    command("evaluate", f"checkpoint={run}", "out=score.json")
    score = json.loads(Path("score.json").read_text())
    assert (score["count"], score["edit_error"]) == (2, pytest.approx(score["mse"] / score["mse_unchanged"]))


@pytest.mark.parametrize("options", [{}, {"buckets": True, "bucket_no_upscale": True}, {"random_crop": True}])
def test_an_aligned_reference_gets_its_images_resize_crop_and_flip(options):
    for folder in ("after", "before"):
        Path("pairs", folder).mkdir(parents=True)
        for name in ("wide.png", "tall.png"):
            shutil.copy(name, Path("pairs", folder))
    data, module = opened("flux2", flip=True, cache_latents=False, trigger="a", **options), FlowFinetuneModule()
    batches = [first_batch(data, module, index, key) for index in (0, 1) for key in range(6)]
    assert all(torch.equal(batch["pixels"], batch["reference0.pixels"]) for batch in batches)
    assert len({batch["pixels"].numpy().tobytes() for batch in batches}) >= 4


@pytest.mark.parametrize(("family", "texts"), [("flux2", 0), ("qwen21", 1)])
def test_a_changed_reference_is_encoded_again_and_nothing_else(family, texts, caplog):
    editing_pairs(Path("pairs"))
    module = FlowFinetuneModule(family=family)
    first_batch(opened(family), module)
    Image.fromarray(np.random.default_rng().integers(256, size=(48, 48, 3), dtype=np.uint8)).save("pairs/before/3.png")
    caplog.clear()
    with caplog.at_level("INFO", "lightning_diffusion"):
        first_batch(opened(family), module)
    wanted = ["Encoded 1 references.", *texts * ["Encoded 1 instructions with their references."]]
    assert [message for message in caplog.messages if message.startswith("Encoded")] == wanted


def two_references():
    """Six examples of two references each, as folders."""
    editing_pairs(Path("pairs"), 6)
    Path("pairs/second").mkdir()
    for number in range(6):
        texture(50 + number, (40, 70)).save(f"pairs/second/{number}.png")
    return [
        (f"after/{n}.png", Path(f"pairs/after/{n}.txt").read_text(), f"before/{n}.png", f"second/{n}.png")
        for n in range(6)
    ]


def described(data):
    return [(item.content, item.captions, [one.content for one in item.references]) for item in data.items[0]]


def test_the_same_pairs_in_every_layout_are_the_same_examples():
    import datasets

    rows = two_references()
    wanted = described(opened("flux2", reference_root=["pairs/before", "pairs/second"]))
    assert [len(references) for *_, references in wanted] == [2] * 6

    Path("numbered").mkdir()
    for number, (_, _, first, second) in enumerate(rows):
        shutil.copy(Path("pairs", first), f"numbered/{number}_2.png")
        shutil.copy(Path("pairs", second), f"numbered/{number}_10.PNG")
    Path("folder.toml").write_text("[[datasets]]\nimage_directory = 'pairs/after'\ncontrol_directory = 'numbered'")
    names = "image_path", "caption", "control_path_2", "control_path_10"
    Path("pairs/list.jsonl").write_text(
        "\n".join(json.dumps(dict(zip(names, row, strict=True)), sort_keys=True) for row in rows)
    )
    Path("list.toml").write_text("[[datasets]]\nimage_jsonl_file = 'pairs/list.jsonl'")
    cells = [[text if n == 1 else Image.open(Path("pairs", text)) for n, text in enumerate(row)] for row in rows]
    datasets.Dataset.from_list([dict(zip(["image", "text", "a", "b"], row, strict=True)) for row in cells]).to_parquet(
        "a.parquet"
    )
    assert described(opened("flux2", reference_root="numbered")) == wanted
    for root in ("folder.toml", "list.toml"):
        assert described(opened("flux2", root, reference_root=None)) == wanted
    assert described(opened("flux2", "a.parquet", reference_root=None, reference_column=["a", "b"])) == wanted
    Path("pairs/metadata.csv").write_text("File Name;Text;A;B\n" + "\n".join(map(";".join, rows)))
    assert described(opened("flux2", "pairs", reference_root=None, reference_column=["a", "b"])) == wanted


def test_file_name_is_the_reference_in_a_table_with_output_and_instruction():
    rows = two_references()
    wanted = described(opened("flux2"))
    shutil.rmtree("pairs/second")
    lines = [{"output": result, "instruction": text, "file_name": source} for result, text, source, _ in rows]
    Path("pairs/metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert described(opened("flux2", "pairs", reference_root=None)) == wanted


def test_a_whole_name_claims_its_reference_before_a_number_does():
    for name in ("after/a.jpg", "after/a_1.jpg", "before/a.png", "before/a_1.png", "before/a_2.png"):
        Path("pairs", name).parent.mkdir(parents=True, exist_ok=True)
        texture(len(name), (32, 32)).save(Path("pairs", name))
    items = opened("flux2", trigger="a").items[0]
    found = {Path(item.name).name: [Path(one.picture.name).name for one in item.references] for item in items}
    assert found == {"a.jpg": ["a.png", "a_2.png"], "a_1.jpg": ["a_1.png"]}


def test_unpaired_files_are_listed_on_both_sides(capsys):
    editing_pairs(Path("pairs"))
    Path("pairs/before/3.png").rename("pairs/before/three.png")
    words = Path("run"), "pairs/after", "flux2", "data.reference_root=pairs/before"
    assert "3.png has none" in refusal(train_flow, *words)
    assert "three.png" in capsys.readouterr().err and not Path("run").exists()
    assert len(opened("flux2", skip_unpaired=True).items[0]) == 11


def test_edits_of_one_reference_fall_on_one_side_of_the_split():
    editing_pairs(Path("pairs"), 24)
    for number in range(12):
        shutil.copy(f"pairs/before/{number}.png", f"pairs/before/{number + 12}.png")
    train, val = ({item.references[0].content for item in split.items} for split in opened("flux2", val_size=6).splits)
    assert len(val) == 3 and not train & val


def test_the_audit_lists_shifted_zoomed_and_identical_pairs(caplog):
    for folder in ("after", "before"):
        Path("pairs", folder).mkdir(parents=True)
    whole = texture(0, (560, 560), detail=140)
    boxes = {f"by{shift}": (20 + shift, 20, 532 + shift, 532) for shift in (0, 1, 6)} | {"zoomed": (28, 28, 524, 524)}
    for name, box in boxes.items():
        whole.crop((20, 20, 532, 532)).save(f"pairs/before/{name}.png")
        whole.resize((512, 512), box=box).point(lambda value: 255 - value).save(f"pairs/after/{name}.png")
    for folder, seed in (("before", 1), ("after", 2)):
        texture(seed, (512, 512), detail=128).save(f"pairs/{folder}/unrelated.png")
        texture(3, (512, 512)).save(f"pairs/{folder}/same.png")
    opened("flux2", resolution=512, trigger="a").sample_settings({})
    identical, shifted = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "1 images are identical" in identical and "same.png" in identical
    assert shifted.startswith("2 of 6") and "by6.png: 6 px" in shifted and "zoomed.png" in shifted


def test_an_object_that_moves_over_a_still_background_is_no_misalignment():
    scene, thing = (np.array(texture(seed, (256, 256), detail=128).convert("L")) for seed in (0, 1))
    before, after = scene.copy(), scene.copy()
    before[64:192, 60:160], after[64:192, 80:180] = thing[:128, :100], thing[:128, :100]
    assert misalignment(before, after) < 1


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["model.family=zimage"], "Z-Image cannot take reference"),
        (["model.family=krea2"], "Krea 2 cannot take reference"),
        (["model.family=qwen21", "data.random_crop=true"], "random_crop"),
        (["data.reference_root=pairs"], "does not hold the results"),
        (["sample.reference=gone.png"], "gone.png"),
        (["run_dir=pairs/before/run"], "reference_root"),
    ],
)
def test_what_cannot_work_is_refused(words, reason):
    editing_pairs(Path("pairs"))
    usual = "data.reference_root=pairs/before", "data.resolution=32"
    assert reason in refusal(train_text, "flow_finetune", "run", "pairs/after", *usual, *words)


def test_other_recipes_refuse_a_dataset_file_with_references():
    editing_pairs(Path("pairs"))
    Path("a.toml").write_text("[[datasets]]\nimage_directory = 'pairs/after'\ncontrol_directory = 'pairs/before'")
    assert "klein" in refusal(train_text, "sd_finetune", "run", "a.toml")


def test_a_prompt_file_names_the_references_of_its_previews(capsys):
    editing_pairs(Path("pairs"))
    Path("prompts.txt").write_text("red --ci wide.png --ci tall.png --w 64\nblue\n")
    words = "data.reference_root=pairs/before", "sample.prompts=prompts.txt", "eval_every=4"
    run = train_flow(Path("run"), "pairs/after", "flux2", *words)
    assert "edit nothing: blue" in capsys.readouterr().err
    assert (run / "previews" / "samples-00000004.png").is_file()
    command("export", f"checkpoint={run}", "out=lora.safetensors", "captions=true")
    assert b"wide.png" not in Path("lora.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux2", pytest.param("qwen21", marks=pytest.mark.thorough)])
def test_a_miniature_learns_two_edits_that_hold_on_new_pictures(family):
    editing_pairs(Path("pairs"), 200)
    learning = "model.adapter=none optimizer.lr=2e-3 trainer.max_steps=500 data.batch_size=16 condition_dropout=0"
    words = "data.reference_root=pairs/before", "data.val_size=20", "schedule.shape=cosine", "log_every=100"
    module = load_model(train_flow(Path("run"), "pairs/after", family, *words, *learning.split()))
    edits = list(editing.scored_edits(module, None, module.sampling(steps=4, guidance=1)))

    def error(change):
        changed = [edit._replace(sampling=replace(edit.sampling, **change(n))) for n, edit in enumerate(edits)]
        return editing.score(module, changed, [0])

    right = error(lambda n: {})
    shuffled = error(lambda n: {"pixels": edits[n - 1].sampling.pixels})
    swapped = error(lambda n: {"prompt": {"white": "black", "black": "white"}[edits[n].sampling.prompt]})
    print(right, shuffled, swapped)
    assert right["edit_error"] < 0.5 and right["mse"] < min(shuffled["mse"], swapped["mse"]) / 2


@pytest.mark.slow
def test_plan_counts_the_references(tmp_path):
    plain, edit = (planned(tmp_path, f"experiment=flux2_klein_{kind}", "card=h100") for kind in ("lora", "edit"))
    assert edit["peak_memory_gib"] > plain["peak_memory_gib"] + 0.5
