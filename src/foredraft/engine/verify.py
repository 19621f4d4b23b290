"""Lays out one pass of the target over prompt chunks and drafts, and splits its results by request."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.drafters.draft import Node
from foredraft.engine.request import Request
from foredraft.ops.logits import Logits, OnDevice
from foredraft.ops.protocol import Floats
from foredraft.ops.rows import Rows


class RequestOutputs(NamedTuple):
    """One request's share of a pass."""

    logits: Logits
    """[1 + draft tokens, vocabulary]. It has no rows while the request's prefill is incomplete."""
    states: Floats | None
    """[computed tokens + draft tokens, aux_hidden_layers * hidden], if the drafter asked for hidden states.

    With `FINAL_STATES` it has the rows of `logits` instead."""
    prompt_logits: Logits
    """[`Request.rows_to_score`, vocabulary]."""


class TargetPass:
    """The rows of one pass: for each request, `num_tokens` of its committed tokens and then its draft nodes."""

    def __init__(self, num_tokens: Mapping[Request, int], draft_nodes: Mapping[Request, Sequence[Node]]) -> None:
        self.rows = rows = Rows()
        self.paths: dict[Request, list[tuple[int, ...]]] = {}
        """For each request's root and draft nodes, the cache slots of the draft tokens down to that node."""
        self._spans: dict[Request, tuple[slice, slice, slice]] = {}
        for request, count in num_tokens.items():
            length, first_row, first_scored = len(request.tokens), len(rows), len(rows.outputs)
            rows.outputs += (first_row + row for row in request.rows_to_score(count))
            first_output = len(rows.outputs)
            request.add_rows(rows, count)
            slots: dict[Node | None, tuple[int, ...]] = {}
            for slot, node in enumerate(draft_nodes.get(request, ()), length):
                slots[node] = (*slots.get(node.parent, ()), slot)
                rows.add_node(node.path[-1], length, slots[node])
                rows.want_logits()
            self.paths[request] = [(), *slots.values()]
            self._spans[request] = (
                slice(first_output, len(rows.outputs)),
                slice(first_row, len(rows)),
                slice(first_scored, first_output),
            )

    def split(self, results: Sequence[Logits], *, final_states: bool = False) -> dict[Request, RequestOutputs]:
        """Divide the results of `Decoder.forward` among the requests."""
        logits, states = results[0], np.asarray(results[1]) if len(results) > 1 else None
        outputs = {}
        for request, (logit_rows, state_rows, scored_rows) in self._spans.items():
            own_states = None if states is None else states[logit_rows if final_states else state_rows]
            outputs[request] = RequestOutputs(logits[logit_rows], own_states, logits[scored_rows])
            if isinstance(logits, OnDevice):  # A GPU samples all the announced rows in one launch.
                for row, path in zip(logits[logit_rows], self.paths[request], strict=False):
                    request.sampler.expect(row, len(path))
        return outputs
