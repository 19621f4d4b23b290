import pytest

from foredraft.data.text import decode_text

WESTERN = ["", "a", "é", "£5", "café", "¿Qué?", "åäö\n", "½ × ¾ ± §", "“naïve” – €5", '<meta charset="cp1252"> é']  # noqa: RUF001
OTHER = ["你好", "Привет", "😀", "Ã© is mojibake", "\x1b[31m\x07", "x" * 5000 + "é" + "y" * 9000]


@pytest.mark.parametrize("text", WESTERN + OTHER, ids=lambda text: ascii(text[:8]))
def test_unicode_of_any_length_reads_right(text):
    assert decode_text(text.encode(), "file") == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode_text(f"\ufeff{text}".encode(encoding), "file") == text


@pytest.mark.parametrize("text", WESTERN, ids=ascii)
def test_windows_1252_reads_right_with_a_notice(text, caplog):
    assert decode_text(text.encode("cp1252"), "file") == text
    assert ("Windows-1252" in caplog.text) != text.isascii()
