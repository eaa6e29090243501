import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffusion_rl import InputError
from diffusion_rl.io.files import cache_folder
from diffusion_rl.io.text import decode

CAPTIONS = [
    "",
    "a",
    "é",
    "ÀÉ",
    "Ã©",
    "猫",
    "고양이",
    "кот",
    "😀",
    "❤️",
    "é ½",
    "£5 °",
    "^_^ ♥",
    "charset=cp1252 é",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_captions_are_never_misread(encoding, caplog):
    captions = [first + second for first in CAPTIONS for second in CAPTIONS]
    assert [decode(caption.encode(encoding), "x") for caption in captions] == captions
    assert not caplog.text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")))
def test_any_utf8_is_read_as_utf8(text):
    assert decode(text.encode(), "x") == text


def test_windows_1252_is_read():
    assert decode("“café”\r\n".encode("cp1252"), "a.txt") == "“café”\n"


@pytest.mark.parametrize("raw", ["a cat".encode("utf-16-le"), b"\x81\x8d"])
def test_what_is_not_text_is_refused(raw):
    with pytest.raises(InputError, match=r"a\.txt: .*save it as UTF-8"):
        decode(raw, "a.txt")


def test_the_cache_follows_xdg(tmp_path):
    assert cache_folder() == tmp_path / "cache" / "diffusion_rl"
