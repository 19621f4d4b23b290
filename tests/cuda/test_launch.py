"""`Backend.launch`, its handles and its streams, and the stand-in for graphs that all the other tests rely on."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from strict_capture import CaptureError

from foredraft.ops.arrays import Arrays
from foredraft.ops.cache_spec import LayerCache, RecurrentCache
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.launch import Handle

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the stand-in for graphs")


class Pair(NamedTuple):
    first: object
    second: object


class Total:
    """Work with a side effect."""

    def __init__(self, backend):
        self.total = backend.arrays.full((3,), 0)

    def add(self, values, factor=1):
        self.total += values * factor
        return self.total, values[:1]


def same(*inputs):
    return inputs


def spy(monkeypatch, name):
    monkeypatch.setattr(Stream, name, calls := mock.create_autospec(real := getattr(Stream, name), side_effect=real))
    return calls


@pytest.mark.parametrize("capture", [False, True])
def test_a_nest_goes_up_in_one_upload_and_comes_back_as_it_was(cuda, monkeypatch, capture):
    backend, generator = cuda(), np.random.default_rng(0)
    uploads = spy(monkeypatch, "upload")
    for _ in range(2):
        floats, empty = generator.random((3, 5), np.float32), np.zeros((4, 0), np.int64)
        inputs = Pair(floats.T, (floats[0] > 0.5, empty, "a", 2.5)), None, generator.integers(1 << 60, size=7), ()
        results = tuple(handle.read() for handle in backend.launch(same, *inputs, capture=capture))
        np.testing.assert_equal(results, inputs)
        assert [each.dtype for each in (results[0].first, *results[0].second[:2])] == [np.float32, bool, np.int64]
    assert uploads.call_count == 2


def test_work_runs_once_a_launch_and_later_replays_leave_its_results_alone(cuda, captures):
    total = Total(backend := cuda())
    handles = [backend.launch(total.add, np.arange(3) + step)[0] for step in range(3)]
    assert [handle.read().tolist() for handle in handles] == [[0, 1, 2], [1, 3, 5], [3, 6, 9]]
    assert len(captures) == 1
    assert math.isnan(handles[0].seconds)
    assert handles[1].seconds > 0


def test_each_shape_and_plain_value_has_a_graph(cuda, captures):
    total = Total(backend := cuda())
    for size, factor in [(3, 1), (1, 1), (3, 10), (3, 1), (3, 10)]:
        result, _ = backend.launch(total.add, np.ones(size, np.int64), factor)
    assert (result.read().tolist(), len(captures)) == ([23] * 3, 3)


@pytest.mark.parametrize("capture", [False, True])
def test_a_handle_is_an_input_and_only_another_back_ends_visits_the_host(cuda, monkeypatch, capture):
    backend, other = cuda(), cuda()
    waits = spy(monkeypatch, "wait")
    for step in range(2):
        [own], [foreign] = (each.launch(same, Pair(np.arange(5) + step, 1)) for each in (backend, other))
        results = backend.launch(same, own, np.ones(1), foreign, Handle(np.arange(2)), capture=capture)
        assert waits.call_count == 1
        expected = [Pair(np.arange(5) + step, 1), np.ones(1), Pair(np.arange(5) + step, 1), np.arange(2)]
        np.testing.assert_equal([each.read() for each in results], expected)
        waits.reset_mock()


def test_one_wait_serves_all_that_was_prefetched_earlier_on_its_stream_or_a_joined_one(cuda, monkeypatch):
    backend = cuda()
    waits, context = spy(monkeypatch, "wait"), backend.execution_context(1)

    def prefetched():
        [handle] = backend.launch(same, np.arange(2))
        handle.prefetch()
        return handle

    with context():
        joined = prefetched()
    backend.join()
    with context():
        beside = prefetched()
    earlier, read, later, [empty] = prefetched(), prefetched(), prefetched(), backend.launch(same, (None, np.ones(0)))
    counts = []
    for handle in (empty, read, earlier, joined, read, beside, later):
        handle.read()
        counts.append(waits.call_count)
    assert counts == [0, 1, 1, 1, 1, 2, 3]


def test_a_context_gives_only_its_own_thread_another_stream_with_other_graphs(cuda, captures):
    backend = cuda()

    def stream():
        return backend.launch(same, np.arange(2))[0].stream

    main = stream()
    with backend.execution_context(1)(), ThreadPoolExecutor(1) as pool:
        assert stream() is not main
        assert stream().arrivals is not main.arrivals
        assert pool.submit(stream).result() is main
    assert (stream(), len(captures)) == (main, 2)


def test_graphs_keep_neither_their_works_owner_nor_the_back_end_alive(cuda):
    total = Total(backend := cuda())
    backend.launch(total.add, np.arange(3))
    owner, stream = weakref.ref(total), weakref.ref(backend.launch(total.add, np.arange(3))[0].stream)
    gc.collect()
    gc.disable()
    try:
        del total
        assert owner() is None
        del backend
        assert stream() is None
    finally:
        gc.enable()


def test_the_array_functions_agree_with_numpys_inside_a_graph(cuda):
    def every(xp, floats, whole):
        return (
            *(xp.full((2, 1), value) for value in (True, -1, 0.5)),
            *(xp.where(whole > 1, *sides) for sides in [(whole, -1), (0.5, floats), (whole, whole * 2)]),
            *(limit(whole, bound) for limit in (xp.minimum, xp.maximum) for bound in (2, whole[0])),
            *(function(floats) for function in (xp.exp, xp.log, xp.tanh, xp.argsort)),
            xp.max(floats, 0), xp.concat([whole, whole[:, :1]], 1), xp.argsort(whole), xp.floats(whole),
            xp.searchsorted(xp.arange(3), whole.T),
        )  # fmt: skip

    backend, generator = cuda(), np.random.default_rng(0)
    for _ in range(2):
        inputs = generator.random((2, 40), np.float32), generator.integers(4, size=(2, 40))
        for handle, expected in zip(
            backend.launch(every, backend.arrays, *inputs), every(Arrays(), *inputs), strict=True
        ):
            np.testing.assert_allclose(handle.read(), expected, rtol=1e-5, strict=True)
    np.testing.assert_array_equal(backend.arrays.read(backend.arrays.upload(inputs[0].T)), inputs[0].T, strict=True)


@pytest.mark.parametrize("transient", [False, True])
def test_a_copy_reads_every_slot_before_it_writes_any_and_skips_padding(cuda, transient):
    backend = cuda(kv_cache_dtype="int8")
    store = backend.kv_store((LayerCache(2, 24), RecurrentCache(2100, 3), LayerCache(2, 24)), 1)
    arrays = {
        (layer, id(each)): each for layer, own in store.arrays.entries.items() for each in own if each is not None
    }
    for array in arrays.values():
        array.copy_(torch.randint(100, array.shape))
    expected = {key: array.cpu().clone() for key, array in arrays.items()}

    def move(sources, destinations):
        store.copy(sources, destinations, transient=transient)
        return ()

    for sources, destinations in [([3, 9, 4, 5], [2, -1, 3, 4]), ([-1, 15, 0, 0], [-1, 0, -1, 7])]:
        backend.launch(move, np.array(sources), np.array(destinations))
        real = np.array(destinations) >= 0
        for (layer, _), array in expected.items():
            if (layer == 1) == transient:
                array[np.array(destinations)[real]] = array[np.array(sources)[real]]
    assert all(torch.equal(arrays[key].cpu(), array) for key, array in expected.items())


def assign(values, index):
    values[index] = 0


@interpreted
@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, x: x[0].item(),
        lambda xp, x: x.tolist(),
        lambda xp, x: bool(x.any()),
        lambda xp, x: x.nonzero(),
        lambda xp, x: x[x > 0],
        lambda xp, x: x[x[0]],
        lambda xp, x: x[[0, 1]],
        lambda xp, x: x[np.arange(2)],
        lambda xp, x: x.repeat_interleave(x),
        lambda xp, x: assign(x.clone(), x),
        lambda xp, x: assign(x.clone(), 0),
        lambda xp, x: x + torch.arange(3),
        lambda xp, x: torch.tensor(1, device=x.device),
        lambda xp, x: xp.upload(np.arange(3)),
        lambda xp, x: xp.read(x),
        lambda xp, x: setattr(xp, "kept", x + 1),
    ],
)
def test_the_stand_in_refuses_what_a_capture_would(cuda, mistake):
    def work(values):
        mistake(backend.arrays, values)
        return ()

    (backend := cuda()).launch(work, np.arange(3), capture=False)
    with pytest.raises(AssertionError, match=r"on the host|upload|download|keeps a tensor"):
        backend.launch(work, np.arange(3))


@interpreted
@pytest.mark.parametrize(
    "changed", [{"size": 1}, {"number": 2}, {"table": torch.zeros(3)}, {"negates": False}], ids=str
)
def test_the_stand_in_refuses_a_replay_that_depends_on_the_host(cuda, changed):
    backend, state = cuda(), {"size": 2, "number": 1, "table": torch.zeros(3), "negates": True}

    def work(values):
        result = (values + state["table"])[: state["size"]]
        result[:1] = state["number"]
        return (-result if state["negates"] else result,)

    for _ in range(2):
        assert backend.launch(work, np.arange(3))[0].read().tolist() == [-1, -1]
    state |= changed
    with pytest.raises(CaptureError, match="where the capture had"):
        backend.launch(work, np.arange(3))
