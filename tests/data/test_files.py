from dataclasses import dataclass

import pytest

from foredraft.data.files import locked, replacing, write_bytes
from foredraft.data.journal import Journal
from foredraft.errors import ForedraftError


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new folder" / "file"
    write_bytes(path, b"old")

    def fill_the_disk():
        with replacing(path) as partial:
            partial.write_bytes(b"ne")
            raise OSError(28, "No space left on device")

    with pytest.raises(ForedraftError, match=r"Cannot write .*No space left"):
        fill_the_disk()
    assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == {"file": b"old"}


def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    file, link = tmp_path / ("n" * 255), tmp_path / "link"
    write_bytes(file, b"old", private=True)
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o640)
    link.symlink_to(file)
    write_bytes(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o640)


@dataclass
class Entry:
    number: int


@pytest.mark.parametrize(
    ("tail", "numbers"), [("", [1]), ('{"num', [1]), ('{"number": ', [1]), ('{"number": 2}', [1, 2])]
)
def test_a_journal_is_mended_only_when_it_is_added_to(tmp_path, tail, numbers):
    (path := tmp_path / "journal").write_text(content := '{"number": 1}\n' + tail)
    journal = Journal(path, Entry)
    assert path.read_text() == content
    journal.add(Entry(3))
    assert Journal(path, Entry).records == journal.records == [*map(Entry, numbers), Entry(3)]


@pytest.mark.parametrize("content", ["notes", '{"a": 1}', '{"number": "many"}', "[1]\n", "[" * 9999], ids=len)
def test_another_file_is_not_taken_for_a_journal(tmp_path, content):
    (path := tmp_path / "journal").write_text(content)
    with pytest.raises(ForedraftError, match="line 1 is damaged, or was not written by this command"):
        Journal(path, Entry)
    assert path.read_text() == content


def test_a_folder_has_one_run_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(ForedraftError, match="Another run is using"), locked(tmp_path):
        pass
    with locked(tmp_path):
        assert not any(tmp_path.iterdir())
