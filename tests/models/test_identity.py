"""A large file is hashed once, however many runs ask for its identity."""

import hashlib
import os
from unittest import mock

from foredraft.runtime import identity


def test_a_noted_digest_serves_until_the_file_changes_or_the_note_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(identity, "_FEWEST_NOTED_BYTES", 4)
    monkeypatch.setattr(hashlib, "file_digest", reads := mock.Mock(wraps=hashlib.file_digest))

    def reads_after_a_new_run():
        identity._read_digest.cache_clear()
        assert identity.file_digest(path) == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        return reads.call_count

    (path := tmp_path / "weights").write_bytes(b"first")
    assert (reads_after_a_new_run(), reads_after_a_new_run()) == (1, 1)
    path.write_bytes(b"other")
    os.utime(path, (1, 1))
    assert (reads_after_a_new_run(), reads_after_a_new_run()) == (2, 2)
    [note] = (tmp_path / "cache/digests").iterdir()
    note.write_bytes(note.read_bytes()[:-1])
    assert reads_after_a_new_run() == 3
