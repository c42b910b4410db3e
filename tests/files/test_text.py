import pytest

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import decode_text


@pytest.mark.parametrize("data", [b"a red cat\0", b"a red\0 cats", b"a red cat" + bytes(23)])
def test_stray_zero_bytes_are_not_taken_for_utf_16(data):
    with pytest.raises(UserError, match="has NUL characters"):
        decode_text(data, "a.txt")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark(encoding):
    assert decode_text("a red café, 猫".encode(encoding), "a.txt") == "a red café, 猫"
    assert decode_text("рыжий кот".encode(encoding), "a.txt", encoding) == "рыжий кот"
