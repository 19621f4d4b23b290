"""No call from Python may corrupt memory. These matter most under the sanitizers."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.ops import _native
from foredraft.ops._native import (
    Activation,
    AttentionSettings,
    DeltaSettings,
    Device,
    KVStore,
    LayerShape,
    Matrix,
    Program,
    Routing,
)
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.row_arrays import to_arrays
from foredraft.ops.rows import Rows

GOOD = Rows([1, 2], [0, 1], [0, 0], [0, 1], [1, 1], [[], [1]], [[0, 1]], [1])

SILU, Q8_0_BLOCK = Activation.silu, np.zeros((1, 34), np.uint8)


@pytest.fixture(scope="module")
def device():
    return Device(_native.instruction_sets()[0], 3, 4)


def store(pages, shape=None):
    return KVStore([shape or LayerShape(1, 4)], pages, pages, 2)


def delta_settings(key_heads=1, kernel=2 * 12, vectors=2):
    return DeltaSettings(key_heads, False, [0.5] * kernel, [1] * vectors, [0] * vectors, [1] * 4, 1e-6)


def record_delta(settings=None, width=20):
    """A recurrent layer with two value heads, whose result has the width 8."""
    program = Program(store(2, LayerShape(window=2, record_width=16, state_heads=2, key_dim=2, value_dim=4)))
    mixed = program.rope_table([0.3] * (width // 2), 1, False)
    result = program.gated_delta(mixed, program.columns(mixed, 0, 4), 0, settings or delta_settings())
    program.keep(program.gather_output_rows(result))
    return program


def record_experts(device, routing=(1, True, []), gate_up=(32, 32, True), down=(64, 16, False)):
    program = Program(store(2))
    matrices = (Matrix(device, "F32", *shape) for shape in (gate_up, down))
    x = program.input_embeds(32, False)
    return program.experts(x, program.columns(x, 0, 2), *matrices, [], 0, SILU, Routing(*routing))


def record(device):
    """A program over 10 tokens and 2 pages, with a result of width 8. It alone keeps its parts alive."""
    table = Matrix(device, "F32", 10, 16, False)
    table.load(0, "F32", np.random.default_rng(0).normal(size=(10, 16)).astype(np.float32).view(np.uint8))
    program = Program(store(2))
    program.keep(
        program.gather_output_rows(
            program.attention(
                program.embed(table, False), program.rope_table([1, 0.1], 1, False), 0, AttentionSettings()
            )
        )
    )
    return program


def run(device, program, rows):
    result = np.zeros((len(rows.outputs), 8), np.float32)
    program.run(device, rows, [result])
    return result


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1, 10]},
        {"tokens": [-1, 2]},
        {"tokens": [1, 2**40]},
        {"tokens": [1, None]},
        {"positions": [0]},
        {"sequences": [0, 1]},
        {"slots": [0, 32]},
        {"slots": [-1, 1]},
        {"prefixes": [0, 1]},
        {"prefixes": [33, 1]},
        {"prefixes": [1, 32]},
        {"prefixes": [1, -1], "ancestor_slots": [[], [0, 1]]},
        {"ancestor_slots": [[], [32]]},
        {"tables": [[0, 2]]},
        {"tables": [[-1]]},
        {"tables": [[]]},
        {"outputs": [2]},
    ],
    ids=str,
)
def test_bad_rows_are_refused_and_the_program_still_runs(device, change):
    program = record(device)
    expected = run(device, program, GOOD)
    with pytest.raises(ValueError, match=r"\w"):
        run(device, program, replace(GOOD, **change))
    assert np.array_equal(run(device, program, GOOD), expected)


def test_arrays_give_what_lists_do_even_with_gaps(device):
    program, arrays = record(device), to_arrays(GOOD)
    with_gaps = arrays._replace(tokens=np.array([2, 7, 1])[::-2], ancestor_slots=np.array([[-1, 1], [-1, -1]]).T)
    for rows in arrays, with_gaps:
        assert np.array_equal(run(device, program, rows), run(device, program, GOOD))


@pytest.mark.parametrize(
    ("field", "values", "reason"),
    [
        ("tokens", [1, 2**32 + 2], "32-bit"),
        ("tokens", [1.0, 2.0], "wrong type"),
        ("tokens", [[1, 2]], "wrong shape"),
        ("positions", [0], "one entry a row"),
        ("slots", [-1, 1], "no page"),
        ("ancestor_slots", [[-1, -1], [-1, 1]], "no page"),
        ("ancestor_slots", [[-1], [2**32 + 1]], "32-bit"),
        ("tables", [[0, -1]], "outside the cache"),
        ("outputs", [2], "not a row"),
        ("states", [[[0, 0, 0]]], "wrong shape"),
        ("states", [[[0, 2**32]]], "32-bit"),
    ],
    ids=str,
)
def test_bad_arrays_are_refused(device, field, values, reason):
    with pytest.raises(ValueError, match=reason):
        run(device, record(device), to_arrays(GOOD)._replace(**{field: np.array(values)}))


@settings(max_examples=300)
@given(st.data())
def test_any_rows_run_or_are_refused(device, data):
    index = st.integers(0, 31) | st.sampled_from([-1, 32, 2**31 - 1, -(2**31)])
    pair = st.lists(index, min_size=2, max_size=2)
    fields = {"positions": pair, "slots": pair, "prefixes": pair, "ancestor_slots": st.tuples(*[st.lists(index)] * 2)}
    name = data.draw(st.sampled_from(list(fields)))
    try:
        result = run(device, record(device), replace(GOOD, **{name: data.draw(fields[name])}))
    except ValueError:
        assert name != "positions"
    else:
        assert np.isfinite(result).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda d: Device("sse1", 1, 1),
        lambda d: Device("portable", 0, 1),
        lambda d: Device("portable", 1, 0),
        lambda d: Device("portable", 1, 5),
        lambda d: Matrix(d, "F16", 0, 4, False),
        lambda d: Matrix(d, "F16", 2**30, 2**30, True),
        lambda d: Matrix(d, "F16", 4, 4, False).load(3, "F16", np.zeros((2, 8), np.uint8)),
        lambda d: Matrix(d, "F16", 4, 4, False).load(-1, "F16", np.zeros((1, 8), np.uint8)),
        lambda d: Matrix(d, "F16", 4, 4, False).load(0, "F16", np.zeros((1, 7), np.uint8)),
        lambda d: Matrix(d, "F32", 4, 4, False).load(0, "F16", np.zeros((4, 8), np.uint8)),
        lambda d: Matrix(d, "Q9_0", 4, 4, False),
        lambda d: Matrix(d, "Q4_0", 1, 32, False).load(0, "Q8_0", Q8_0_BLOCK),
        lambda d: Matrix(d, "Q8_0", 1, 32, False).load(1, "Q8_0", Q8_0_BLOCK),
        lambda d: Matrix(d, "Q8_0", 1, 64, False).load(0, "Q8_0", Q8_0_BLOCK),
        lambda d: Matrix(d, "Q8_0", 2, 16, False).load(0, "Q8_0", Q8_0_BLOCK),
        lambda d: Matrix(d, "Q8_0", 1, 32, False).load(0, "Q8_0", Q8_0_BLOCK, [1] * 32),
        lambda d: Matrix(d, "F16", 1, 32, False).load(0, "Q8_0", Q8_0_BLOCK),
        lambda d: Matrix(d, "F16", 4, 4, False, np.zeros(4095, np.uint8)),
        lambda d: Matrix(d, "F16", 4, 4, False, np.zeros(4096, np.uint8)).load(0, "F16", np.zeros((1, 8), np.uint8)),
        lambda d: Matrix(d, "Q8_0", 4, 4, False).load(0, "F16", np.zeros((1, 8), np.uint8), [1] * 5),
        lambda d: Matrix(d, "F16", 4, 4, True).load_bias([0] * 4),
        lambda d: store(0),
        lambda d: store(1, LayerShape(1, 3)),
        lambda d: store(1, LayerShape(1, 514)),
        lambda d: store(1).copy(d, [0], [16], False),
        lambda d: store(1).copy(d, [-1], [0], False),
        lambda d: store(1).copy(d, [0, 1], [2], False),
        lambda d: run(d, Program(store(2)), GOOD),
        lambda d: record(d).rope_table([], 1, False),
        lambda d: (p := record(d)).attention(0, p.rope_table([1] * 3, 1, False), 0, AttentionSettings()),
        lambda d: record(d).add(0, 1),
        lambda d: record(d).add(2, 3),
        lambda d: record(d).scale(9, 1),
        lambda d: record(d).convolve(0, 0, []),
        lambda d: record(d).convolve(0, 0, [1] * 17),
        lambda d: record(d).convolve(0, 0, [1] * 48),
        lambda d: record(d).convolve(0, 3, [1] * 16),
        lambda d: record(d).convolve(3, 3, [1] * 8),
        lambda d: (p := record(d)).convolve(0, p.input_embeds(3, False), [1] * 16),
        lambda d: (p := record(d)).convolve(0, p.input_embeds(1, False), [1] * 32),
        lambda d: KVStore([], 1, 1, 1),
        lambda d: record(d).gather_output_rows(3),
        lambda d: record(d).gather_output_rows(5),
        lambda d: record(d).keep(5),
        lambda d: record(d).concat([]),
        lambda d: record(d).concat([0, 3]),
        lambda d: record(d).input_embeds(0, False),
        lambda d: record(d).rms_norm(0, [1], 0),
        lambda d: record(d).silu(9),
        lambda d: record(d).stack(0, 0),
        lambda d: record(d).unstack(0, True),
        lambda d: (p := record(d)).stack(0, p.input_embeds(15, True)),
        lambda d: (p := record(d)).stack(p.input_embeds(16, True), 0),
        lambda d: (p := record(d)).gather_output_rows(p.stack(0, p.input_embeds(16, True))),
        lambda d: (p := record(d)).attention(p.input_embeds(16, True), 1, 0, AttentionSettings()),
        lambda d: run(d, record(d), replace(GOOD, aux_rows=replace(GOOD, slots=[0, 99]))),
        lambda d: record(d).write_kv(0, 1, 0, [], 0),
        lambda d: record(d).write_kv(2, 1, 1, [], 0),
        lambda d: record(d).run(d, GOOD, []),
        lambda d: record(d).linear(0, Matrix(d, "F32", 4, 15, False), [], 0, None, SILU),
        lambda d: record(d).linear(0, Matrix(d, "F32", 4, 16, False), [1], 0, None, SILU),
        lambda d: record(d).linear(0, Matrix(d, "F32", 4, 16, False), [], 0, 0, SILU),
        lambda d: record(d).linear(0, Matrix(d, "F32", 8, 16, False), [], 0, 3, SILU),
        lambda d: record(d).attention(1, 1, 0, AttentionSettings()),
        lambda d: record(d).attention(0, 0, 0, AttentionSettings()),
        lambda d: record(d).attention(0, 1, 1, AttentionSettings()),
        lambda d: record(d).attention(0, 1, 0, AttentionSettings(query_norm=[1])),
        lambda d: record(d).run(d, GOOD, [np.zeros((1, 7), np.float32)]),
        lambda d: store(1, LayerShape(1, 4, window=-1)),
        lambda d: store(1, LayerShape(record_width=8, state_heads=1, key_dim=4096, value_dim=4)),
        lambda d: record(d).attention(0, 1, 0, AttentionSettings(sinks=[1])),
        lambda d: record(d).attention(0, 1, 0, AttentionSettings(value_norm=[1])),
        lambda d: record(d).attention(0, 1, 0, AttentionSettings(growth=1, growth_period=0)),
        lambda d: record(d).columns(0, 9, 8),
        lambda d: record(d).columns(0, -1, 8),
        lambda d: record(d).gate(0, 1, SILU),
        lambda d: record(d).linear_blocks(0, Matrix(d, "F32", 64, 16, False), 0),
        lambda d: record(d).linear_blocks(0, Matrix(d, "F32", 64, 15, False), 1),
        lambda d: record(d).short_conv(0, 0, [1] * 16),
        lambda d: record(d).gated_delta(0, 1, 0, delta_settings()),
        lambda d: record_delta(width=22),
        lambda d: record_delta(delta_settings(key_heads=0)),
        lambda d: record_delta(delta_settings(kernel=13)),
        lambda d: record_delta(delta_settings(kernel=9 * 12)),
        lambda d: record_delta(delta_settings(vectors=1)),
        lambda d: record_delta().attention(0, 0, 0, AttentionSettings()),
        lambda d: record_experts(d, routing=(3, True, [])),
        lambda d: record_experts(d, routing=(1, True, [1])),
        lambda d: record_experts(d, gate_up=(32, 32, False)),
        lambda d: record_experts(d, down=(32, 16, False)),
        lambda d: record_experts(d, gate_up=(16, 32, True), down=(64, 8, False)),
        lambda d: Matrix(d, "MXFP4", 1, 32, False).load(0, "F32", np.zeros((1, 128), np.uint8)),
        lambda d: d.gumbel_top_k(np.zeros(4, np.float32), 0, 0, 0, 1),
    ],
)
def test_bad_shapes_are_refused(device, call):
    with pytest.raises(ValueError, match=r"\w"):
        call(device)


def test_the_programs_that_those_cases_spoil_are_accepted(device):
    assert record_experts(device)
    assert run(device, record_delta(), GOOD).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda d: Matrix(None, "F16", 4, 4, False),
        lambda d: Matrix(d, "F16", 4, 4, False).load(0, "F16", np.zeros((1, 16), np.uint8)[:, ::2]),
        lambda d: Program(None),
        lambda d: record(d).embed(None, False),
        lambda d: run(None, record(d), GOOD),
        lambda d: record(d).run(d, GOOD, [np.zeros((1, 8), np.float16)]),
        lambda d: d.gumbel_top_k(np.zeros(4, np.float64), 0, 0, 1, 1),
    ],
)
def test_bad_types_are_refused(device, call):
    with pytest.raises(TypeError):
        call(device)


@settings(max_examples=300)
@given(st.data())
def test_any_rows_and_states_of_a_recurrent_layer_run_or_are_refused(device, data):
    index = st.integers(0, 3) | st.sampled_from([-1, 16, 31, 32, 2**31 - 1, -(2**31)])
    pair = st.lists(index, min_size=2, max_size=2)
    fields = {
        "slots": pair,
        "prefixes": pair,
        "ancestor_slots": st.tuples(*[st.lists(index)] * 2),
        "transient_tables": st.lists(st.lists(index, max_size=3), max_size=2),
        "states": st.lists(st.lists(st.tuples(index, index), max_size=3), max_size=2),
    }
    with suppress(ValueError):
        rows = replace(GOOD, **data.draw(st.fixed_dictionaries({}, optional=fields)))
        assert np.isfinite(run(device, record_delta(), rows)).all()


@pytest.mark.parametrize(
    "input_embeds", [None, np.zeros((1, 8), np.float32), np.zeros((2, 7), np.float32), np.zeros((2, 8))]
)
def test_vectors_of_another_shape_are_refused(device, input_embeds):
    program = Program(store(2))
    program.keep(program.gather_output_rows(program.input_embeds(8, False)))
    good = np.arange(16, dtype=np.float32).reshape(2, 8)
    assert np.array_equal(run(device, program, replace(GOOD, input_embeds=good)), good[1:])
    with pytest.raises((ValueError, TypeError)):
        run(device, program, replace(GOOD, input_embeds=input_embeds))


def test_a_program_outlives_the_device_that_loaded_it_and_runs_on_another(device):
    program = record(Device(_native.instruction_sets()[0], 2, 1))
    gc.collect()
    assert np.array_equal(run(device, program, GOOD), run(device, record(device), GOOD))


def test_python_threads_can_share_a_device(device):
    program = record(device)
    expected = run(device, program, GOOD)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda i: run(device, program if i % 2 else record(device), GOOD), range(400))
    assert all(np.array_equal(result, expected) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_without_the_workers():
    device = Device("portable", 4, 1)
    program = record(device)
    expected = run(device, program, GOOD)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        same = np.array_equal(run(device, program, GOOD), expected)
        del program, device
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_signal_breaks_off_a_long_pass(device):
    """A pass that ran to its end would have written the result before Python saw the signal."""
    program, square = Program(store(64)), Matrix(device, "BF16", 256, 256, False)
    x = program.embed(square, False)
    for _ in range(100_000):
        x = program.linear(x, square, [], 0, None, SILU)
    program.keep(x)
    rows, result = Rows(), np.ones((1024, 256), np.float32)
    rows.add_sequence(list(range(64)), [0] * 1024)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            program.run(device, rows, [result])
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert result.all()


def test_an_environment_variable_forces_the_instruction_set(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", "portable")
    assert CpuBackend(1).name == "cpu (portable)"
    monkeypatch.setenv("FOREDRAFT_ISA", "mmx")
    with pytest.raises(ForedraftError, match=r"FOREDRAFT_ISA='mmx'.*portable"):
        CpuBackend(1)
