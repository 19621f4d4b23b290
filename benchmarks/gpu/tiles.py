"""Times the linear kernel with each tile that fits the card, against the tile that the engine chooses."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
import triton

from foredraft.ops.cuda import tiles
from foredraft.ops.cuda.kernels import linear, pointwise
from foredraft.ops.cuda.matrix import CudaMatrix
from foredraft.ops.dtype import DType
from foredraft.runtime.devices import DeviceConfig, choose_hardware

QWEN3_8B = {"gate and up": (24_576, 4096), "down": (4096, 12_288)}
TYPES, ROWS = (DType.Q4_K, DType.BF16, DType.Q6_K), (16, 1024, 32)
"""Each is in the order of importance, since the time may run out."""
COLD_BYTES = 256 << 20  # So many bytes of weights take turns, so that none are in the L2 cache.


@dataclass
class Layer:
    """Copies of one matrix with random bits, and an input for them."""

    matrices: list[CudaMatrix]
    rows: int

    @cached_property
    def x(self) -> pointwise.Staged:
        matrix = self.matrices[0]
        values = torch.randn(self.rows, matrix.inputs, device=matrix.arrays[0].device)
        return pointwise.stage(values, None, matrix.input_dtype, matrix.padded_inputs)

    @cached_property
    def arrivals(self) -> torch.Tensor:
        return self.x.values.new_zeros(tiles.MOST_ARRIVALS, dtype=torch.int32)

    def run(self, tile: tiles.Tile) -> torch.Tensor:
        for matrix in self.matrices:
            result = linear.linear(self.x, matrix, self.arrivals, tile=tile)
        return result

    def microseconds(self, tile: tiles.Tile) -> float:
        if self.arrivals.is_cuda:
            seconds = triton.testing.do_bench_cudagraph(lambda: self.run(tile), rep=5, return_mode="median") / 1e3
        else:
            started = time.perf_counter()
            self.run(tile)
            seconds = time.perf_counter() - started
        return 1e6 * seconds / len(self.matrices)


def random_matrices(device: str, outputs: int, inputs: int, dtype: DType, cold_bytes: int) -> list[CudaMatrix]:
    backend = choose_hardware(DeviceConfig(device=device), check_room=lambda _: None).target
    count = 1 + cold_bytes // backend.matrix_bytes(outputs, inputs, dtype)
    matrices = [backend.matrix(outputs, inputs, dtype) for _ in range(count)]
    for array in itertools.chain.from_iterable(matrix.arrays for matrix in matrices):
        if array.is_floating_point():
            array.normal_()
        else:  # Clearing a bit of each half's exponent keeps the scales finite.
            array.random_().bitwise_and_(0x3FFF3FFF)
    return matrices


def neighbours(tile: tiles.Tile, *, quantized: bool) -> Iterator[tiles.Tile]:
    """The tiles that differ from this one in one respect. Each takes about a second to compile."""
    yield tile._replace(outputs=64 if tile.outputs == 128 else 2 * tile.outputs)
    yield tile._replace(warps=12 - tile.warps)
    yield tile._replace(stages=tile.stages + 1)
    yield tile._replace(stages=tile.stages - 1)
    if tile.rows >= 64:
        yield tile._replace(rows=2 * tile.rows)
    if not quantized:
        yield tile._replace(inputs=128 if tile.inputs != 128 else 64)


def compare(layer: Layer, deadline: float) -> list[str]:
    """The chosen tile and its time, the best and its time, and whether all that were tried gave the same bits."""
    matrix = layer.matrices[0]
    chosen = tiles.choose_tile(linear.product_of(matrix), layer.rows, tiles.shared_bytes(layer.arrivals.device))
    expected, times, same = layer.run(chosen), {chosen: layer.microseconds(chosen)}, True
    for tile in neighbours(chosen, quantized=bool(matrix.format)):
        if time.monotonic() > deadline:
            break
        try:
            same &= torch.equal(layer.run(tile), expected)
        except triton.OutOfResources:
            continue
        times[tile] = layer.microseconds(tile)
    cells = [(", ".join(map(str, tile)), f"{times[tile]:.0f}") for tile in (chosen, min(times, key=times.get))]
    return [*cells[0], *cells[1], str(len(times)), "yes" if same else "**no**"]


def sweep(device: str, *, tiny: bool, seconds: float) -> list[str]:
    """The lines of a table. A tile is its rows, outputs, inputs, stages and warps."""
    shapes, types, row_counts = ({"tiny": (64, 512)}, TYPES[:2], ROWS[:1]) if tiny else (QWEN3_8B, TYPES, ROWS)
    lines = ["| Matrix | Rows | Chosen tile | µs | Best tile | µs | Tiles tried | Same bits |", "|---" * 8 + "|"]
    deadline = time.monotonic() + seconds
    for rows, dtype, (name, shape) in itertools.product(row_counts, types, shapes.items()):
        if time.monotonic() > deadline:
            return [*lines, "", "The time ran out before the other matrices."]
        layer = Layer(random_matrices(device, *shape, dtype, 0 if tiny else COLD_BYTES), rows)
        lines.append(f"| {' | '.join([f'{name}, {dtype.name}', str(rows), *compare(layer, deadline)])} |")
    return lines
