"""Makes the CPU back end behave as a GPU does, with fixed shapes and rows of padding, but at the CPU's speed."""

from dataclasses import replace

import numpy as np

from foredraft.ops.arrays import Arrays
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.row_arrays import RowArrays, to_lists
from foredraft.ops.tree import TreeOps
from foredraft.ops.verification import VerificationOps
from foredraft.sampling import device
from foredraft.sampling.batch import HostSampler


class FixedShapes(Arrays):
    on_host = False


def pad_like_a_gpu(monkeypatch):
    """It applies to the back ends that are made afterwards. Rows of padding each run alone, in a spare page."""
    make_store, compile_pass = CpuBackend.kv_store, CpuBackend.compile

    def kv_store(self, spec, pages, transient_pages=None, states=1):
        store = make_store(self, spec, pages + 1, (transient_pages or pages) + 1, states)
        store.spare_pages, copy = (pages, transient_pages or pages), store.copy
        store.copy = lambda old, new, transient=False: copy(old[new >= 0], new[new >= 0], transient=transient)
        return store

    def compile(self, forward, store):
        run = compile_pass(self, forward, store)
        return lambda rows: run(set_padding_aside(rows, *store.spare_pages) if isinstance(rows, RowArrays) else rows)

    monkeypatch.setattr(device, "device_sampler", lambda samplers, xp, size, depth: HostSampler(samplers, size))
    monkeypatch.setattr(CpuBackend, "arrays", FixedShapes())
    monkeypatch.setattr(CpuBackend, "trees", TreeOps(FixedShapes()))
    monkeypatch.setattr(CpuBackend, "verification", VerificationOps(FixedShapes()))
    monkeypatch.setattr(CpuBackend, "padded", lambda self, count: count + 1 + -(count + 1) % 4)
    monkeypatch.setattr(CpuBackend, "kv_store", kv_store)
    monkeypatch.setattr(CpuBackend, "compile", compile)


def set_padding_aside(arrays, page, transient_page):
    real = arrays.slots >= 0
    assert (np.diff(arrays.sequences) >= 0).all()
    assert np.bincount(arrays.sequences[: 1 + max(real.nonzero()[0], default=-1)]).max(initial=0) <= arrays.most_rows
    assert (arrays.tokens >= 0).all()
    assert ((arrays.prefixes >= 0) & (arrays.prefixes <= 16 * arrays.tables.shape[1])).all()
    rows = to_lists(arrays._replace(aux_rows=None))
    for row in (~real).nonzero()[0].tolist():
        rows.sequences[row], rows.slots[row], rows.prefixes[row], rows.ancestor_slots[row] = len(rows.tables), 0, 1, []
        rows.tables.append([page])
        rows.transient_tables += [[transient_page]] * bool(rows.transient_tables)
        rows.states += [[(0, 0)]] * bool(rows.states)
    return replace(rows, aux_rows=arrays.aux_rows and set_padding_aside(arrays.aux_rows, page, transient_page))
