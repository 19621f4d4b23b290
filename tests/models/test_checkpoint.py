import os

import psutil
import pytest
import torch
from safetensors.torch import save_file

from foredraft import ForedraftError
from foredraft.checkpoints import safetensors as checkpoint
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.ops.reference.ops import TORCH_DTYPES, to_torch


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"matrix": torch.ones(50, 4), "packed": torch.ones(4, dtype=torch.int8)}, path)
    return path


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("chunk_bytes", "shape"), [(100, (37, 5)), (1, (3, 5)), (16, (37,))])
def test_chunks_join_to_the_tensor(path, monkeypatch, dtype, chunk_bytes, shape):
    monkeypatch.setattr(checkpoint, "CHUNK_BYTES", chunk_bytes)
    tensor = torch.randn(shape).to(dtype)
    save_file({"a": torch.zeros(3), "b": tensor}, path, metadata={"format": "pt"})
    weights = Checkpoint("model", [path])
    chunks = [(first, to_torch(rows)) for first, rows in weights.read_chunks("b", shape)]
    assert len(chunks) > 1
    assert all(torch.equal(rows, tensor[first : first + len(rows)]) for first, rows in chunks)
    assert torch.equal(torch.cat([rows for _, rows in chunks]), tensor)
    assert torch.equal(to_torch(weights.read("b", shape)), tensor)
    assert TORCH_DTYPES[weights.dtype("b")] == dtype


def test_resident_memory_does_not_grow_with_the_file(path):
    shape = (1 << 16, 1 << 10)
    save_file({"big": torch.empty(shape)}, path)
    process = psutil.Process()
    before = process.memory_info().rss
    peak = max(process.memory_info().rss for _ in Checkpoint("model", [path]).read_chunks("big", shape))
    assert peak - before < path.stat().st_size / 2
    path.unlink()


@pytest.mark.parametrize("method", [Checkpoint.read, Checkpoint.read_chunks])
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("lm_head.weight", (4,), "lacks the tensor lm_head.weight"),
        ("matrix", (4, 50), r"matrix of shape \[50, 4\] where its config implies \[4, 50\]"),
        ("packed", (4,), "stores packed as I8"),
    ],
)
def test_an_unusable_tensor_is_named(path, method, name, shape, message):
    with pytest.raises(ForedraftError, match=message):
        method(Checkpoint("model", [path]), name, shape)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ForedraftError, match=r"model\.safetensors is truncated"):
        Checkpoint("model", [path])


def test_file_truncated_after_it_was_opened(path):
    weights = Checkpoint("model", [path])
    os.truncate(path, 300)
    with pytest.raises(ForedraftError, match="truncated"):
        weights.read("matrix", (50, 4))


def test_git_lfs_pointer(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n")
    with pytest.raises(ForedraftError, match="git lfs pull"):
        Checkpoint("model", [path])
