"""The trigger word, kohya's separator, whole captions, listings of images, and a size that is not square."""

import json
import pickle

import pytest
from PIL import Image

from lightning_diffusion import FlowFinetuneData, SDFinetuneData, UserError
from lightning_diffusion.data.captioned.augmentation import Augmentation


def pictures(folder, *captions):
    folder.mkdir(exist_ok=True)
    for number, caption in enumerate(captions):
        Image.new("RGB", (64, 96), (40 * number, 0, 0)).save(folder / f"{number}.png")
        if caption is not None:
            (folder / f"{number}.txt").write_bytes(caption.encode())
    return folder


def captions_of(data):
    return [item.captions for item in sorted(data.training_items, key=lambda item: item.name)]


def test_the_trigger_reaches_every_caption_once_and_no_class_picture(tmp_path):
    root = pictures(tmp_path / "own", "a dog", "[Trigger] on a beach", "a photo of ohwx, red", "ohwxy dog", None)
    data = SDFinetuneData(root, trigger="ohwx", prior_root=pictures(tmp_path / "class", "a dog"), resolution=32)
    wanted = ["ohwx, a dog", "ohwx on a beach", "a photo of ohwx, red", "ohwx, ohwxy dog", "ohwx"]
    assert captions_of(data) == [(caption,) for caption in wanted]
    assert data.class_images.given[0].captions == ("a dog",)
    assert sorted(data.sample_settings({})["prompts"]) == sorted(wanted)
    assert data.sample_settings({"prompts": ["[trigger] runs", "a cat"]})["prompts"] == ["ohwx runs", "a cat"]
    assert data.sample_settings({"prompts": ["on a beach"]})["prompts"] == ["ohwx, on a beach"]


@pytest.mark.parametrize(
    ("caption", "settings", "start", "end"),
    [
        ("a, b, c, d", {"trigger": "ohwx"}, ["ohwx"], []),
        ("a, b, c, d", {"trigger": "ohwx", "keep_tokens": 1}, ["ohwx", "a"], []),
        ("a, b, [trigger] dog, c, d", {"trigger": "ohwx"}, ["ohwx dog"], []),
        ("a, b, c, 猫猫, d", {"trigger": "猫猫"}, ["猫猫"], []),
        ("x, y ||| a, b, c, d", {"keep_tokens_separator": "|||", "keep_tokens": 1}, ["x", "y"], []),
        ("x, ||| a, b, c, d ||| z", {"keep_tokens_separator": "|||", "trigger": "ohwx"}, ["ohwx", "x"], ["z"]),
        ("a, b, c, d", {"keep_tokens_separator": "|||", "keep_tokens": 2}, ["a", "b"], []),
    ],
)
def test_pinned_tags_survive_shuffling_and_dropout(caption, settings, start, end):
    augmentation = Augmentation(shuffle_tags=True, tag_dropout=0.5, **settings)
    (prepared,) = pickle.loads(pickle.dumps(augmentation.prepared((caption,))))  # as a loader worker gets it
    variants = [text.split(", ") for text in augmentation.variants(prepared, 100, "salt")]
    assert "|" not in prepared and start + end in variants
    middles = {tuple(tags[len(start) : len(tags) - len(end)]) for tags in variants}
    assert all(tags[: len(start)] == start and tags[len(tags) - len(end) :] == end for tags in variants)
    assert {("c", "d"), ("d", "c")} <= middles or len(middles) > 20


def test_a_caption_of_several_paragraphs(tmp_path):
    root, whole = pictures(tmp_path / "own", "sks  dog \r\n\r\nred wood\r\n"), [("sks dog\n\nred wood",)]
    (toml := tmp_path / "musubi.toml").write_text("[[datasets]]\nresolution = 64\nimage_directory = 'own'")
    assert captions_of(FlowFinetuneData(root)) == captions_of(SDFinetuneData(toml)) == whole
    assert captions_of(SDFinetuneData(root, caption_lines="whole")) == whole
    assert (
        captions_of(SDFinetuneData(root))
        == captions_of(FlowFinetuneData(toml, caption_lines="first"))
        == [("sks dog",)]
    )


def test_a_subset_lists_its_images_in_a_file(tmp_path):
    root, toml = pictures(tmp_path / "own", "unread", None, None), tmp_path / "a.toml"
    rows = [{"image_path": str(root / "0.png"), "caption": "first"}, {"image_path": "own\\1.png", "caption": "second"}]
    (tmp_path / "list.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    toml.write_text("[[datasets]]\nresolution = 64\nimage_jsonl_file = 'list.jsonl'\ncache_directory = 'cache'")
    assert captions_of(FlowFinetuneData(toml)) == [("first",), ("second",)]

    entries = {"0": {"caption": "a dog", "tags": "red, wood"}, "D:\\old\\2.png": {"tags": "blue"}}
    (tmp_path / "meta.json").write_text(json.dumps(entries))
    toml.write_text(
        "[[datasets]]\nresolution = 64\n[[datasets.subsets]]\nimage_dir = 'own'\nmetadata_file = 'meta.json'"
    )
    assert captions_of(SDFinetuneData(toml)) == [("a dog, red, wood",), ("blue",)]
    (tmp_path / "meta.json").write_text(json.dumps({**entries, "gone": {"caption": "a"}}))
    with pytest.raises(UserError, match="gone"):
        captions_of(SDFinetuneData(toml))


def test_a_portrait_size_without_buckets_is_every_images_and_the_previews(tmp_path):
    root = pictures(tmp_path / "own", "a", "b")
    (toml := tmp_path / "a.toml").write_text("[[datasets]]\nresolution = [32, 64]\nimage_directory = 'own'")
    for data in (FlowFinetuneData(toml, buckets=True), FlowFinetuneData(root, fixed_size=(32, 64))):
        assert {item.bucket for item in data.training_items} == {(32, 64)}
        assert data.sample_settings({}).items() >= {"width": 32, "height": 64}.items()
    with pytest.raises(UserError, match="32×64 must be multiples of 64"):
        FlowFinetuneData(root, fixed_size=(32, 64), resolution=64).check_buckets(64)


def test_the_trigger_does_not_hide_unread_captions_or_overrule_skipping(tmp_path):
    root = pictures(tmp_path / "own", "a dog", None)
    assert captions_of(SDFinetuneData(root, trigger="ohwx", skip_uncaptioned=True)) == [("ohwx, a dog",)]
    (root / "1.xmp").touch()
    assert captions_of(SDFinetuneData(root, trigger="ohwx"))[1] == ("ohwx",)
    (root / "1.tags").write_text("red")
    with pytest.raises(UserError, match=r"not read: .*1\.tags"):
        captions_of(SDFinetuneData(root, trigger="ohwx"))
    assert captions_of(SDFinetuneData(root, trigger="ohwx", default_caption="[trigger]"))[1] == ("ohwx",)
