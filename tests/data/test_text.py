from pathlib import Path

import pytest

from foredraft.data import text as reader
from foredraft.data.text import decode_text, read_text
from foredraft.errors import ForedraftError

WESTERN = ["", "a", "é", "£5", "café", "¿Qué?", "åäö\n", "½ × ¾ ± §", "“naïve” – €5", '<meta charset="cp1252"> é']  # noqa: RUF001
OTHER = ["你好", "Привет", "😀", "Ã© is mojibake", "\x1b[31m\x07", "x" * 5000 + "é" + "y" * 9000]


@pytest.mark.parametrize("text", WESTERN + OTHER, ids=lambda text: ascii(text[:8]))
def test_unicode_of_any_length_reads_right(text):
    assert decode_text(text.encode(), "file") == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode_text(f"\ufeff{text}".encode(encoding), "file") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Why is the café's sky blue?", "cp1252"), ("Почему небо голубое?", "cp1251"), ("为什么天空是蓝色的", "gbk")],
    ids=["western", "cyrillic", "chinese"],
)
def test_a_legacy_encoding_is_refused_by_name(text, encoding):
    with pytest.raises(ForedraftError, match=f"is not UTF-8 and may be .*{encoding.upper()}"):
        decode_text(f"{text}\n".encode(encoding), "file")
    with pytest.raises(ForedraftError, match="is not UTF-8"):
        decode_text(b"a\n" * reader.CHUNK_BYTES + text.encode(encoding), "file")


def test_an_endless_file_is_refused(monkeypatch):
    monkeypatch.setattr(reader, "MAX_TEXT_BYTES", 10**6)
    with pytest.raises(ForedraftError, match="over the limit of 1 MB"):
        read_text(Path("/dev/zero"))
