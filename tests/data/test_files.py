import pytest

from foredraft.data.files import locked, replacing, write_bytes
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


def test_a_folder_has_one_run_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(ForedraftError, match="Another run is using"), locked(tmp_path):
        pass
    with locked(tmp_path):
        assert not any(tmp_path.iterdir())
