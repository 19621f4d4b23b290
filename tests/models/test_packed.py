import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny import save_tiny_model

from foredraft.checkpoints import packed
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.cpu.matrix import PackedMatrix
from foredraft.ops.rows import Rows


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed, "_FEWEST_PARAMETERS", 0)
    return tmp_path / "cache" / "packed"


@pytest.fixture
def model(tmp_path):
    return save_tiny_model(tmp_path / "model", "qwen2")  # its biases are not in the cache


def logits(model, quantize="int4"):
    source, backend = ModelSource(model), CpuBackend(1)
    weights = load_weights(source.config, source.weights(), backend, quantize=quantize)
    rows = Rows(outputs=[0, 1, 2])
    rows.add_sequence([0], [5, 6, 7])
    return Decoder(source.config, weights, backend, 1).run(rows)


def files(cache):
    return sorted(path for path in cache.glob("*") if path.name != "lock" and path.suffix != ".checked")


def test_a_second_start_packs_nothing_and_gives_the_same_bits(cache, model, monkeypatch):
    first = {quantize: logits(model, quantize) for quantize in ("int8", "int4")}
    assert len(files(cache)) == 2
    assert not np.array_equal(first["int8"], first["int4"])
    monkeypatch.delattr(PackedMatrix, "load")
    monkeypatch.delattr(packed, "_checksum")
    for quantize, expected in first.items():
        assert np.array_equal(logits(model, quantize), expected)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[:-1], id="truncated"),
        pytest.param(lambda data: data[:100], id="no weights"),
        pytest.param(lambda data: b"\xff" + data[1:], id="header"),
        pytest.param(lambda data: b"[" * 30_000 + data[30_000:], id="nested"),
        pytest.param(lambda data: data[:-8192] + bytes(4096) + data[-4096:], id="overwritten"),
    ],
)
def test_a_damaged_file_is_made_again(cache, model, damage):
    expected = logits(model)
    [path] = files(cache)
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert np.array_equal(logits(model), expected)
    assert path.read_bytes() == whole


def test_a_touched_file_is_read_through_once_and_kept(cache, model, monkeypatch):
    expected = logits(model)
    files(cache)[0].touch()
    monkeypatch.delattr(PackedMatrix, "load")
    assert np.array_equal(logits(model), expected)
    monkeypatch.delattr(packed, "_checksum")
    assert np.array_equal(logits(model), expected)


def test_new_weights_replace_the_old_even_under_the_old_date(cache, model, tmp_path):
    old, weights = logits(model), model / "model.safetensors"
    other, dated = save_tiny_model(tmp_path / "other", "qwen2", seed=1), weights.stat()
    shutil.copyfile(other / weights.name, weights)
    os.utime(weights, ns=(dated.st_atime_ns, dated.st_mtime_ns))
    new = logits(model)
    assert len(files(cache)) == 1
    assert np.array_equal(new, logits(other))
    assert not np.array_equal(new, old)


def test_another_layout_is_not_read(cache, model, monkeypatch):
    logits(model)
    before = files(cache)[0].read_bytes()
    monkeypatch.setattr(packed, "PACKING_VERSION", -1)
    logits(model)
    assert files(cache)[0].read_bytes() != before


def test_a_deleted_models_file_goes_at_the_next_save(cache, model, target):
    logits(model)
    [orphan] = files(cache)
    shutil.rmtree(model)
    logits(target)
    assert len(files(cache)) == 1
    assert not orphan.exists()


def test_a_full_disk_is_a_notice_and_leaves_nothing(cache, model, monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert np.isfinite(logits(model)).all()
    assert "No space left on device); set FOREDRAFT_CACHE" in caplog.text
    assert files(cache) == []


def test_the_copy_of_private_weights_is_private(cache, model):
    (model / "model.safetensors").chmod(0o600)
    logits(model)
    assert files(cache)[0].stat().st_mode & 0o777 == 0o600


def test_starts_at_the_same_time_agree(cache, model):
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(logits, [model] * 4))
    assert all(np.array_equal(each, logits(model)) for each in results)
    assert len(files(cache)) == 1


def test_it_can_be_switched_off(cache, model, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", "off")
    monkeypatch.chdir(model)
    logits(model)
    assert not cache.exists()
    assert not (model / "off").exists()
