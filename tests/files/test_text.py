from itertools import product

import pytest

from lightning_diffusion.errors import UserError
from lightning_diffusion.files.text import decode_text


@pytest.mark.parametrize("data", [b"a red cat\0", b"a red\0 cats", b"a red cat" + bytes(23)])
def test_stray_zero_bytes_are_not_taken_for_utf_16(data):
    with pytest.raises(UserError, match="has NUL characters"):
        decode_text(data, "a.txt")


TEXTS = ["a red cat", "café", "a’s", "猫", "рыжий", "😀 ^_^ ★☆", ""]


@pytest.mark.parametrize("key", [None, "cp1252", "shift_jis", "gbk", "cp1251", "utf-16-le", "utf-16", "latin-1"])
def test_unicode_files_read_rightly_whatever_the_key(key):
    marked = [("\ufeff", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    for text, (mark, encoding) in product(TEXTS, [("", "utf-8"), *marked]):
        assert decode_text(f"{mark}{text}\r\n".encode(encoding), "a.txt", key) == f"{text}\n"
        assert decode_text(f"{mark}{text}".encode(encoding), "a.txt", key) == text


@pytest.mark.parametrize(
    ("text", "key"),
    [
        *(("café", "cp1252"), ("café", "CP1252"), ("café", "latin-1"), ("рыжий", "cp1251"), ("赤い猫", "shift_jis")),
        *((text, key) for text in ("рыжий", "рыжий кот", "一只猫", "a red cat") for key in ("utf-16-le", "utf-16-be")),
    ],
)
def test_a_named_encoding_is_used_and_none_is_guessed(text, key):
    assert decode_text(text.encode(key), "a.txt", key) == text
    with pytest.raises(UserError, match=r"Cannot tell the encoding of a\.txt"):
        decode_text(text.encode(key), "a.txt")


def test_bytes_that_the_named_encoding_lacks_are_refused():
    with pytest.raises(UserError, match="Cannot tell the encoding"):
        decode_text(b"caf\xe9 \x81", "a.txt", "cp1252")
