"""kohya's dataset files, and loss masks."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_diffusion import Batch, FlowFinetuneData, FlowFinetuneModule, SDFinetuneData, SDFinetuneModule, UserError
from lightning_diffusion.data.stream import BatchPlan
from tests.running import assert_same_run, checkpoint, command, planned, refusal, series, train_text

TOML = """
[general]
shuffle_caption = true
keep_tokens = 1
color_aug = false

[[datasets]]
resolution = 32
batch_size = 2

  [[datasets.subsets]]
  image_dir = 'img\\dog'
  class_tokens = "sks dog"
  num_repeats = 3
  flip_aug = true
  caption_extension = "txt"

  [[datasets.subsets]]
  image_dir = "reg"
  class_tokens = "dog"
  is_reg = true

[[datasets]]
resolution = [64, 64]

  [[datasets.subsets]]
  image_dir = "img/cat"
  caption_prefix = "photo,"
  shuffle_caption = false
  caption_dropout_rate = 1
"""


def picture(path, caption=None, size=(40, 40)):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(list(f"{path.parent.name}/{path.name}".encode())).integers(
        256, size=(4, 4, 3), dtype=np.uint8
    )
    Image.fromarray(coarse).resize(size).save(path)
    if caption:
        path.with_suffix(".txt").write_text(caption)


@pytest.fixture
def toml(tmp_path):
    root = tmp_path / "project"
    picture(root / "img/dog/a.png", "sks, red, green, blue, one, two")
    for name in ("img/dog/b.png", "img/dog/deeper/c.png", "reg/a.png", "reg/b.png"):
        picture(root / name)
    picture(root / "img/cat/a.png", "cat, one, two")
    (root / "dataset.toml").write_text(TOML)
    return root / "dataset.toml"


def batch_of(data, name, count=60):
    index = next(index for index, item in enumerate(data.training_items) if item.name.endswith(name))
    return data.splits[0].batch(BatchPlan([index] * count, list(range(count))))


@pytest.mark.slow
def test_each_subset_has_its_own_settings(toml):
    data, module = SDFinetuneData(toml, cache_latents=False), SDFinetuneModule()
    found = {item.name.partition("img/")[2]: (item.captions, item.repeats, item.bucket) for item in data.training_items}
    assert found == {
        "dog/a.png": (("sks, red, green, blue, one, two",), 3, (32, 32)),
        "dog/b.png": (("sks dog",), 3, (32, 32)),
        "cat/a.png": (("photo, cat, one, two",), 1, (64, 64)),
    }
    assert (data.batch_size, data.resolution, [item.captions for item in data.class_images.given]) == (
        2,
        64,
        [("dog",)] * 2,
    )
    data.encode_for(module, torch.device("cpu"))
    data.encoding.tokenizers = lambda texts: {"texts": texts}
    dog, cat = (batch_of(data, name).tensors for name in ("dog/a.png", "cat/a.png"))
    assert len(dog["pixels"].unique(dim=0)) == 2 and len(cat["pixels"].unique(dim=0)) == 1
    assert len(set(dog["texts"])) > 20 and all(text.startswith("sks, ") for text in dog["texts"])
    assert set(cat["texts"]) == {""} and set(cat["prior.texts"]) == {"dog"}


def test_a_language_model_encodes_a_few_shuffles_of_each_caption(toml):
    data, module = FlowFinetuneData(toml, caption_variants=3), FlowFinetuneModule()
    data.encode_for(module, torch.device("cpu"))
    texts = batch_of(data, "dog/a.png")["text"]
    counts = Counter(text.numpy().tobytes() for text in texts)
    assert len(counts) == 3 and min(counts.values()) > 10
    assert torch.equal(texts[0, :4], module.text.stored("sks, blue", torch.device("cpu"))[:4])  # The first tag stays.


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sd_finetune", "flow_finetune"])
def test_typed_keys_win_and_an_edit_is_noticed_on_resuming(toml, tmp_path, recipe):
    words = ["train", f"recipe={recipe}", f"data.root={toml}", "trainer.max_steps=2", "eval_every=0"]
    command(*words, f"run_dir={tmp_path / 'theirs'}")
    command(*words, f"run_dir={tmp_path / 'mine'}", "data.batch_size=3", "data.resolution=48")
    theirs, mine = (checkpoint(tmp_path / name) for name in ("theirs", "mine"))
    assert (theirs["progress"]["position"], theirs["config"]["model"]["resolution"]) == (4, 64)
    assert (mine["progress"]["position"], mine["config"]["model"]["resolution"]) == (6, 48)
    assert planned(tmp_path, *words[1:], "card=h100")["global_batch_size"] == 2
    command(*words, f"run_dir={tmp_path / 'theirs'}", "data.batch_size=1", "trainer.accumulate_grad_batches=2")
    toml.write_text(TOML.replace("flip_aug = true", "flip_aug = false"))
    assert "data.root" in refusal(command, *words, f"run_dir={tmp_path / 'theirs'}")


def test_musubi_tuners_form_and_a_picture_at_two_sizes_stays_on_one_side(captioned, tmp_path):
    sets = (
        f"[[datasets]]\nimage_directory = '{captioned}'\ncache_directory = 'c'\nresolution = {size}\n"
        for size in ("[48, 24]", 64)
    )
    (tmp_path / "a.TOML").write_text("[general]\nenable_bucket = true\n" + "".join(sets), "utf-16")
    train, val = SDFinetuneData(tmp_path / "a.TOML", val_size=3).splits
    assert (len(train.items), len(val.items)) == (18, 6)
    assert {item.content for item in train.items}.isdisjoint(item.content for item in val.items)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("color_aug = false", "color_aug = true\nface_crop_aug_range = [1, 3]", "color_aug, face_crop_aug_range"),
        ("num_repeats = 3", "num_repeat = 3", "not supported: num_repeat"),
        ("num_repeats = 3", "num_repeats = 0", "num_repeats = 0 is not valid"),
        ("[64, 64]", "[64, 64]\nbatch_size = 1", r"batch sizes \[1, 2\]"),
        ("'img\\dog'", '"img\\dog"', "needs 'single' quotes"),
        ("img/cat", "C:/cats", "folder C:/cats, which does not exist"),
        ("img/cat", "img", "those in subfolders do not count"),
        ("[general]", "learning_rate = 1\n[general]", "learning_rate outside"),
        (TOML, "learning_rate = 1", "not a dataset file"),
        (TOML, "train_data_dir = 'img'", "import source="),
    ],
)
def test_what_is_not_honoured_is_named(toml, old, new, message):
    toml.write_text(TOML.replace(old, new))
    with pytest.raises(UserError, match=message):
        SDFinetuneData(toml).summary()


def test_captions_that_the_extension_passes_over_are_counted(toml, caplog):
    SDFinetuneData(toml).summary()
    assert "unread" not in caplog.text
    toml.write_text(TOML.replace('"txt"', '".caption"\nvalidation_seed = 3\nresize_interpolation = "lanczos"'))
    SDFinetuneData(toml).summary()
    assert "for 1 of its pictures" in caplog.text


def test_the_latent_unet_has_no_class_pictures(toml, tmp_path):
    assert "is_reg" in refusal(train_text, "latent_unet", tmp_path / "run", toml)


@pytest.fixture
def masked(tmp_path):
    """The left half of each picture counts."""
    mask = Image.new("L", (128, 64))
    mask.paste(255, (0, 0, 64, 64))
    for name in "ab":
        picture(tmp_path / f"set/2_sks cat/{name}.png", size=(64, 32))
        mask.save(tmp_path / f"set/2_sks cat/{name.upper()}-MaskLabel.png")
    return tmp_path / "set"


def test_a_mask_follows_its_pictures_crop_and_flip(masked):
    data = SDFinetuneData(
        masked, masked_loss=True, resolution=16, flip=True, random_crop=True, interpolation="bilinear"
    )
    for path in masked.rglob("?.png"):
        Image.open(path.with_name(f"{path.stem.upper()}-MaskLabel.png")).resize((64, 32)).save(path)
    data.encode_for(SDFinetuneModule(), torch.device("cpu"))
    batch = batch_of(data, "a.png")
    assert len(batch["loss_mask"].unique(dim=0)) > 10 and torch.equal(batch["loss_mask"], batch["pixels"][:, :1])


@pytest.mark.parametrize("module", [SDFinetuneModule, FlowFinetuneModule])
def test_only_what_is_white_counts(module):
    module, pixels = module(), torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    output = []
    module.register_forward_hook(lambda _, inputs, result: output.append(result) or result.retain_grad())

    def loss(**mask):
        return module.loss(Batch({"pixels": pixels, "captions": ["a"], **mask}, BatchPlan([0], [0]), torch.arange(1)))[
            "loss"
        ]

    mask = torch.zeros(1, 1, 32, 32, dtype=torch.uint8)
    mask[..., :8] = 255
    torch.testing.assert_close(loss(loss_mask=mask) + loss(loss_mask=255 - mask), loss())
    loss(loss_mask=mask).backward()
    gradient = torch.pixel_shuffle(output[-1].grad, module.codec.patch)
    quarter = gradient.shape[-1] // 4
    assert gradient[..., :quarter].all() and not gradient[..., quarter:].any()


@pytest.mark.slow
def test_masks_beside_in_a_folder_or_named_by_a_toml_give_one_run(masked, tmp_path, capsys):
    beside = train_text("sd_finetune", tmp_path / "beside", masked, "data.masked_loss=true")
    plain = train_text("sd_finetune", tmp_path / "plain", masked)
    assert "2 training (4 with repeats)" in (said := capsys.readouterr().err) and "which are not used" in said
    assert series(beside)[1] < 0.7 * series(plain)[1]
    (tmp_path / "masks").mkdir()
    for path in masked.rglob("*Label.png"):
        shutil.move(path, tmp_path / "masks" / f"{path.name[0]}.png")
    assert_same_run(
        train_text("sd_finetune", tmp_path / "apart", masked, f"data.mask_root={tmp_path / 'masks'}"), beside
    )
    subset = "image_dir = 'set/2_sks cat'\nnum_repeats = 2\nclass_tokens = 'sks cat'\nconditioning_data_dir = 'masks'"
    (tmp_path / "a.toml").write_text(f"[[datasets]]\n[[datasets.subsets]]\n{subset}")
    assert_same_run(train_text("sd_finetune", tmp_path / "toml", tmp_path / "a.toml"), beside)
    assert "No picture of" in refusal(train_text, "sd_finetune", tmp_path / "x", masked, "data.masked_loss=true")
    Image.new("L", (9, 9)).save(tmp_path / "masks" / "A.png")
    assert "A.png: it is 9×9" in refusal(train_text, "sd_finetune", tmp_path / "y", tmp_path / "a.toml")


def test_an_alpha_channel_masks_as_the_same_file_beside_its_picture_does(masked, tmp_path):
    for path in masked.rglob("?.png"):
        mask = Image.open(path.with_name(f"{path.stem.upper()}-MaskLabel.png")).resize((64, 32), Image.NEAREST)
        (image := Image.open(path)).putalpha(mask)
        (tmp_path / "alpha").mkdir(exist_ok=True)
        image.save(tmp_path / "alpha" / path.name)
        mask.save(path.with_name(f"{path.stem.upper()}-MaskLabel.png"))
    (tmp_path / "a.toml").write_text(
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'alpha'\nclass_tokens = 'cat'\nalpha_mask = true"
    )
    found, wanted = (
        SDFinetuneData(root, masked_loss=root == masked, resolution=16, cache_latents=False)
        for root in (tmp_path / "a.toml", masked)
    )
    for data in (found, wanted):
        data.encode_for(SDFinetuneModule(), torch.device("cpu"))
    mask = batch_of(found, "a.png", 1)["loss_mask"]
    assert mask[..., :6].min() > 250 and mask[..., 10:].max() < 5
    assert torch.equal(mask, batch_of(wanted, "a.png", 1)["loss_mask"])
