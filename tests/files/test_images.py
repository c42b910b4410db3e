import sys

import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL.PngImagePlugin import PngInfo

from lightning_diffusion import UserError
from lightning_diffusion.data.labelled.layouts import open_dataset
from lightning_diffusion.files.decoding import open_image, open_rgba
from lightning_diffusion.files.images import centre_crop
from tests.awkward import SWAPPED, encoded, noise, picture
from tests.forks import in_a_fork
from tests.running import train_text


def test_every_saved_form_of_one_photo(shared):
    folder = shared / "data" / "image-forms"
    paths = list(folder.iterdir())
    assert len(open_dataset(folder).train) == len(paths) > 20
    for path in paths:
        kind = next(kind for kind in ("colour", "grey", "cutout") if kind in path.name)
        wanted = np.asarray(Image.open(folder / f"expected_{kind}.png").convert("RGB"), float)
        assert np.abs(np.asarray(open_image(path)) - wanted).mean() < 4, path.name


@pytest.mark.parametrize(
    ("name", "values", "grey"),
    [
        ("deep.png", np.full((4, 4), 32896, np.uint16), 128),
        ("deep.tiff", np.full((4, 4), 32896, np.uint16), 128),
        ("float.tiff", np.full((4, 4), 0.2, np.float32), 51),
        ("clear.png", np.zeros((4, 4, 4), np.uint8), 255),
        ("bits.png", np.ones((4, 4), bool), 255),
    ],
)
def test_depth_and_transparency(tmp_path, name, values, grey):
    Image.fromarray(values).save(tmp_path / name)
    assert open_image(tmp_path / name).getpixel((0, 0)) == (grey,) * 3


def test_the_crop_is_the_middle_after_box_halving():
    pixels = np.random.default_rng(0).integers(64, size=(16, 32), dtype=np.uint8) * 4
    halved = pixels.reshape(8, 2, 16, 2).mean((1, 3))
    np.testing.assert_array_equal(centre_crop(Image.fromarray(pixels), 8), halved[:, 4:12])


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize(("orientation", "quarters"), [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_turned_tiff(tmp_path, mode, orientation, quarters, compression):
    stored = Image.fromarray(noise(0, 30)[:20]).convert(mode)
    stored.save(path := tmp_path / "turned.tif", tiffinfo={274: orientation}, compression=compression)
    with path.open("rb") as file:
        for source in (path, file):
            np.testing.assert_array_equal(open_image(source), np.rot90(stored.convert("RGB"), quarters))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF"])
def test_a_colour_profile_is_applied_to_colours_and_not_to_values(kind):
    stored = Image.new("RGB", (16, 16), (40, 40, 200))
    for decoding, wanted in (("colours", (200, 40, 40)), ("values", (40, 40, 200))):
        image = open_image(encoded(stored, kind, icc_profile=SWAPPED), decoding=decoding)
        assert image.getpixel((0, 0)) == pytest.approx(wanted, abs=3)


def test_a_profile_leaves_alpha_alone_and_an_srgb_or_broken_one_changes_nothing():
    stored = Image.new("RGBA", (4, 4), (40, 40, 200, 77))
    assert open_rgba(encoded(stored, "PNG", icc_profile=SWAPPED)).getpixel((0, 0)) == (200, 40, 40, 77)
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"nonsense", SWAPPED[:200]):
        np.testing.assert_array_equal(
            open_image(encoded(Image.fromarray(noise(0)), "PNG", icc_profile=profile)), noise(0)
        )


def test_the_transparent_value_of_a_deep_grey_picture():
    image = open_image(encoded(Image.fromarray(np.array([[0, 1, 32896]], np.uint16)), "PNG", transparency=0))
    assert np.asarray(image)[0, :, 0].tolist() == [255, 0, 128]


def test_odd_metadata_does_not_make_a_picture_unreadable(tmp_path):
    info = PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>0123456789abcdef</rdf:li>" * 40000, zip=True)
    odd = {
        "xmp.png": {"pnginfo": info},
        "profile.png": {"icc_profile": bytes(1_100_000)},
        "exif.png": {"exif": b"just some text here"},
        "exif.webp": {"exif": b"just some text here", "lossless": True},
    }
    for seed, (name, options) in enumerate(odd.items()):
        np.testing.assert_array_equal(open_image(picture(tmp_path / "odd" / name, seed, "a", **options)), noise(seed))
    assert train_text("sd_finetune", tmp_path / "run", tmp_path / "odd", "trainer.max_steps=1").exists()


def test_a_profile_over_pillows_limit_is_still_applied():
    file = encoded(Image.new("RGB", (4, 4), (40, 40, 200)), "PNG", icc_profile=SWAPPED + bytes(1_100_000))
    assert open_image(file).getpixel((0, 0)) == (200, 40, 40)


def read_without_the_extra(path):
    sys.modules["pillow_heif"] = None
    with pytest.raises(UserError) as error:
        open_image(path)
    return str(error.value)


@pytest.mark.slow
def test_heic_as_a_phone_writes_it(tmp_path):
    import pillow_heif

    stored = Image.new("RGB", (64, 32), (40, 40, 200))
    stored.paste((0, 200, 0), (32, 0, 64, 32))
    (exif := Image.Exif())[274] = 6
    pillow_heif.from_pillow(stored).save(path := tmp_path / "IMG_1.HEIC", icc_profile=SWAPPED, exif=exif.tobytes())
    image = open_image(path)
    assert image.size == (32, 64)
    assert [*image.getpixel((8, 8)), *image.getpixel((8, 56))] == pytest.approx([200, 40, 40, 0, 200, 0], abs=6)
    assert "[heic]" in in_a_fork(read_without_the_extra, path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match="IMG_1"):
        open_image(path)


def test_a_grey_profile_does_not_turn_a_colour_picture_grey():
    curve = b"curv" + bytes(4) + (1).to_bytes(4) + (256).to_bytes(2) + bytes(2)  # linear
    tags = (1).to_bytes(4) + b"kTRC" + (144).to_bytes(4) + (14).to_bytes(4)
    profile = (160).to_bytes(4) + SWAPPED[4:16] + b"GRAY" + SWAPPED[20:128] + tags + curve
    pictures = [Image.new("L", (4, 4), 128), Image.new("RGB", (4, 4), (255, 0, 0))]
    found = [open_image(encoded(one, "PNG", icc_profile=profile)).getpixel((0, 0)) for one in pictures]
    assert found == [(188, 188, 188), (255, 0, 0)]
