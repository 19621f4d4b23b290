"""The two measurements that need more than the public API: single passes, and the memory plan."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.random_gguf import FIRST_WORD
from foredraft import LLM
from foredraft.models.source import ModelSource
from foredraft.ops.arrays import Array
from foredraft.ops.row_arrays import RowArrays, to_arrays
from foredraft.ops.rows import Rows
from foredraft.runtime.footprint import Planned


def tree_seconds(llm: LLM, context: int, counts: Sequence[int], runs: int) -> dict[int, float]:
    """The best time of the target's pass over a binary tree of each number of rows, which all ask for logits."""
    engine = llm._runtime.engine
    pool, table = engine.scheduler.pool, engine.scheduler.pool.open(())
    pool.grow(table, context + max(counts))

    def run(rows: RowArrays) -> tuple[Array]:
        return (engine.target.run(rows)[:, :1],)  # The logits stay where they are.

    def seconds(count: int) -> float:
        rows, paths = Rows(outputs=list(range(count))), [()]
        rows.add_sequence(table.pages, [FIRST_WORD], context - 1)
        for node in range(1, count):
            paths.append((*paths[(node - 1) // 2], context + node - 1))
            rows.add_node(FIRST_WORD + node, context, paths[node])
        transient = engine.target.cache.transient
        [launched] = engine.target.backend.launch(run, to_arrays(transient.resolve(rows) if transient else rows))
        launched.read()
        return launched.seconds

    rounds = [{count: seconds(count) for count in counts} for _ in range(1 + runs)][1:]  # The first captures.
    pool.close(table)
    return {count: min(each[count] for each in rounds) for count in counts}


def planned_bytes(llm: LLM, model: Path) -> int:
    """What the memory plan expects the weights and the caches of a model with no drafter to take."""
    engine = llm._runtime.engine
    planned = Planned(ModelSource(model), engine.target.backend, None, llm._runtime.max_context)
    needs, pool = planned.footprint.needs, engine.scheduler.pool
    transient = planned.footprint.transient_bytes(pool.transient.size) if pool.transient else 0
    return needs.weight_bytes + pool.size * needs.page_bytes + transient
