"""Runs one packed matrix on a back end."""

from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.rows import Rows

CACHE = (LayerCache(1, 2),)


def read_back(backend, matrix, count):
    rows = Rows()
    rows.add_sequence(list(range(10)), list(range(count)))
    return backend.compile(lambda ops: [ops.embed(matrix)], backend.kv_store(CACHE, 10))(rows)[0]


def multiply(backend, matrix, x, norm=None):
    rows = Rows(input_embeds=x)
    rows.add_sequence([0], [0] * len(x))
    store = backend.kv_store(CACHE, 1)
    return backend.compile(lambda ops: [ops.linear(ops.input_embeds(x.shape[1]), matrix, norm=norm)], store)(rows)[0]
