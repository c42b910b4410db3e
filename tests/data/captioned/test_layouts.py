import csv
import io
import json
import random
import shutil
import tarfile

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from lightning_diffusion import UserError
from lightning_diffusion.data.captioned.layouts import find_records
from lightning_diffusion.data.captioned.records import ReaderOptions
from lightning_diffusion.recipes.text_to_image.datamodule import CaptionedData
from tests.running import assert_same_run, train_text


def pairs(folder):
    return [(path, path.with_suffix(".txt").read_text("utf-8")) for path in sorted(folder.glob("*.png"), reverse=True)]


def with_pictures(source, out):
    (out / "sub").mkdir()
    for number, (path, _) in enumerate(pairs(source)):
        shutil.copy(path, out / "sub" / f"é{number}.png")
    return [{"file_name": f"sub/é{number}.png", "text": text} for number, (_, text) in enumerate(pairs(source))]


def jsonl(source, out):
    (out / "metadata.jsonl").write_text("\n".join(map(json.dumps, with_pictures(source, out))))


def excel(source, out, encoding="utf-16", separator=";"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    rows = [[row["text"], row["file_name"].replace("/", "\\").upper(), ""] for row in with_pictures(source, out)]
    writer.writerows([["My captions"], [], ["Caption", "File Name", ""], *rows[:3], ["", "", ""], *rows[3:], []])
    (out / "Metadata.CSV").write_bytes(text.getvalue().encode(encoding))


def metadata_parquet(source, out):
    parquet.write_table(pyarrow.Table.from_pylist(with_pictures(source, out)), out / "metadata.parquet")


def table(source):
    return [
        {"id": 1, "text": [text], "image": {"bytes": path.read_bytes(), "path": None}} for path, text in pairs(source)
    ]


def parquet_shards(source, out):
    for number, rows in enumerate((table(source)[:5], table(source)[5:])):
        parquet.write_table(pyarrow.Table.from_pylist(rows), out / f"train-[{number}].parquet")


def saved_dataset(source, out):
    train = datasets.Dataset.from_list(table(source)).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=train).save_to_disk(out)


def webdataset(source, out):
    for shard, part in enumerate((pairs(source)[:5], pairs(source)[5:])):
        with tarfile.open(out / f"{shard}.tar", "w") as archive:
            for number, (path, text) in enumerate(part):
                caption = {"txt": text} if shard else {"json": json.dumps({"caption": text, "url": "x"})}
                for suffix, data in {"png": path.read_bytes(), **{k: v.encode() for k, v in caption.items()}}.items():
                    member = tarfile.TarInfo(f"./a.b/{number}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def kohya_from_windows(source, out):
    (out / "1_thing").mkdir()
    for number, (path, text) in enumerate(pairs(source)):
        shutil.copy(path, out / "1_thing" / f"v1.{number}.PNG")
        encoding, suffix = [("utf-8-sig", "TXT"), ("utf-16", "caption"), ("utf-16-be", "png.txt")][number % 3]
        mark = "\ufeff" if encoding == "utf-16-be" else ""  # The other two codecs write their own.
        (out / "1_thing" / f"V1.{number}.{suffix}").write_bytes(f"{mark}\r\n {text} \r\n".encode(encoding))


def excel_tabs(source, out):
    excel(source, out, "utf-8-sig", "\t")


LAYOUTS = [jsonl, excel, excel_tabs, metadata_parquet, parquet_shards, saved_dataset, webdataset, kohya_from_windows]
WORDS = ["data.buckets=true", "data.flip=true"]


@pytest.fixture(scope="module")
def from_sidecars(captioned, tmp_path_factory):
    return train_text("latent_unet", tmp_path_factory.mktemp("run"), captioned, *WORDS)


@pytest.mark.slow
@pytest.mark.parametrize("write", LAYOUTS)
def test_every_layout_gives_the_same_run(captioned, from_sidecars, tmp_path, write):
    (tmp_path / "data").mkdir()
    write(captioned, tmp_path / "data")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}
    found = [item.captions for item in CaptionedData(tmp_path / "data").items[0]]
    assert sorted(found) == sorted((text,) for _, text in pairs(captioned))
    assert_same_run(train_text("latent_unet", tmp_path / "run", tmp_path / "data", *WORDS), from_sidecars)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "data").rglob("*")}


@pytest.fixture
def two(captioned, tmp_path):
    for name, source in (("a.png", "00.png"), ("b.png", "01.png")):
        shutil.copy(captioned / source, tmp_path / name)
    return tmp_path


def captions(folder, **reading):
    return [record.captions for record in find_records(folder, ReaderOptions(**reading)).train]


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        (
            "jsonl",
            '{"file_name":"./a.png","text":1984}\n\n{"file_name":"b.png","text":["x"," ",2.50]}',
            [("1984",), ("x", "2.50")],
        ),
        ("jsonl", '[{"file_name": "a.png",\n "text": null},\n{"FILE_NAME": "b.png", "Text": "x"}]', [(), ("x",)]),
        ("csv", 'sep=;\nfile_name;text\na.png;"two\xa0\nlines"\nb.png;x\nb.png;y', [("two lines",), ("x", "y")]),
    ],
)
def test_metadata_forms(two, name, text, wanted):
    (two / f"metadata.{name}").write_text(text)
    assert captions(two) == wanted


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("metadata.csv", b"file_name,text\na.png,a cat, sitting", "line 2 has more cells"),
        ("metadata.csv", b'file_name,text\na.png,"open\nb.png,x', "unclosed quote"),
        ("metadata.csv", b"file_name,label\na.png,x", "It has: file_name, label.*data.caption_column"),
        ("metadata.csv", b"file_name,text\n../a.png,x", "outside the folder"),
        ("metadata.csv", b"file_name,text\nC:\\a.png,x", "outside the folder"),
        ("metadata.csv", b"a.png,x", "no header row"),
        ("metadata.jsonl", b'{"file_name":"a.png","text":"x"}\n{"file_name":', "line 2 is not valid JSON"),
        ("metadata.jsonl", b'{"file_name":"a.png","text":{"en":"x"}}', "line 1: a caption must be text"),
        ("metadata.parquet", b"junk", "Cannot read.*metadata.parquet"),
        ("a.txt", "café".encode("cp1252"), r"encoding of .*a\.txt.*data\.encoding"),
    ],
)
def test_what_cannot_be_read_is_named(two, name, data, message):
    (two / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        captions(two)


def test_damaged_metadata_never_crashes(two):
    draw = random.Random(0)
    for name, clean in (
        ("csv", b'file_name,text\r\na.png,"x, y"\r\n'),
        ("jsonl", b'{"file_name":"a.png","text":["x"]}'),
    ):
        outcomes = set()
        for _ in range(400):
            data = bytearray(clean)
            for _ in range(draw.randint(1, 3)):
                at = draw.randrange(len(data))
                data[at : at + draw.randint(0, 3)] = bytes(
                    draw.choices(b'\0\xff\n\r",;[]{}:\\/. 1', k=draw.randint(0, 2))
                )
            (two / f"metadata.{name}").write_bytes(data)
            try:
                outcomes.add(bool(captions(two)))
            except UserError:
                outcomes.add(False)
        assert outcomes == {True, False}
        (two / f"metadata.{name}").unlink()


def test_sidecar_lines_and_a_named_encoding(two):
    (two / "a.txt").write_bytes("café\nsecond".encode("cp1252"))
    assert captions(two, encoding="cp1252") == [("café",), ()]
    assert captions(two, encoding="cp1252", caption_lines="all") == [("café", "second"), ()]


def test_kohya_repeats_and_folder_captions(captioned, tmp_path):
    for folder, names in (("10_sks dog", ["00.png", "01.png", "01.txt"]), ("2_cat", ["02.png"]), ("old", ["03.png"])):
        (tmp_path / folder).mkdir()
        for name in names:
            shutil.copy(captioned / name, tmp_path / folder)
    examples = CaptionedData(tmp_path).splits[0]
    seen = [examples.items[index].captions[0] for index in examples.indices]
    assert sorted(seen) == ["1984"] * 10 + ["cat"] * 2 + ["sks dog"] * 10


def test_splits(captioned, tmp_path):
    for name, write in (("train", jsonl), ("validation", excel)):
        (tmp_path / name).mkdir()
        write(captioned, tmp_path / name)
    assert [len(split.indices) for split in CaptionedData(tmp_path).splits] == [12, 12]


def test_every_problem_is_listed_at_once_and_skipping_is_opt_in(captioned, tmp_path):
    root = shutil.copytree(captioned, tmp_path / "data")
    (root / "03.png").write_text("broken")
    (root / "04.txt").unlink()
    (root / "05.txt").write_text("\n")
    with pytest.raises(
        UserError, match=r"(?s)1 images cannot be read.*03\.png.*2 images have no caption.*04\.png.*05\.png"
    ):
        CaptionedData(root).open()
    summary = CaptionedData(root, skip_unreadable=True, skip_uncaptioned=True, buckets=True).summary()
    assert summary.endswith("9 training and 0 validation examples. Buckets: 12×20: 3, 16×16: 3, 20×12: 3.")
    assert len(CaptionedData(root, skip_unreadable=True, default_caption="thing").items[0]) == 11


def test_the_stamps(shared):
    items = CaptionedData(shared / "data" / "stamps", resolution=64, buckets=True).items[0]
    assert len(items) == 785
    assert next(item for item in items if item.name.endswith("birds_adelaide-rosella.png")).captions == (
        "An Adelaide Rosella.",
    )


def test_kohya_projects_and_padded_numbers(captioned, tmp_path):
    for folder in ("img/05_sks dog", "reg/1_dog"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(captioned / "00.png", tmp_path / folder)
    with pytest.raises(UserError, match=r"data\.root=.*img data\.prior_root=.*reg"):
        captions(tmp_path)
    assert [record.repeats for record in find_records(tmp_path / "img", ReaderOptions()).train] == [5]
    assert captions(tmp_path / "reg" / "1_dog") == [("dog",)]
    shutil.copytree(tmp_path / "reg" / "1_dog", tmp_path / "img" / "00_first")
    assert [record.repeats for record in find_records(tmp_path / "img", ReaderOptions()).train] == [1, 1]
