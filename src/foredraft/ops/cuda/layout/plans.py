"""The plans of one pass. Each is computed when the first layer asks for it."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from foredraft.ops.cuda.layout.attention import AttentionPlan, plan_attention
from foredraft.ops.cuda.layout.recurrence import ScanPlan, list_taps, plan_scan
from foredraft.ops.row_arrays import RowArrays

Plan = TypeVar("Plan")


class Plans:
    def __init__(self, rows: RowArrays) -> None:
        self._rows = rows
        self._plans: dict[Hashable, Any] = {}

    def attention(self, window: int | None, *, outputs_only: bool) -> AttentionPlan:
        return self._plan(plan_attention, window, outputs_only=outputs_only)

    def taps(self, taps: int) -> torch.Tensor:
        return self._plan(list_taps, taps)

    def scan(self, taps: int) -> ScanPlan:
        return self._plan(plan_scan, taps)

    def blocks(self, most: int) -> torch.Tensor:
        """The blocks of outputs that `linear_blocks` computes, padded with -1."""
        return self._plan(_list_blocks, most)

    def _plan(self, make: Callable[..., Plan], size: int | None, **settings: bool) -> Plan:
        if (key := (make, size, *settings.values())) not in self._plans:
            self._plans[key] = make(self._rows, size, **settings)
            # Under PDL a kernel reads plans before it waits for its inputs. An ordinary kernel in between, which starts
            # only when all earlier writes are visible, makes that safe.
            self._rows.slots.new_ones(1)
        plan: Plan = self._plans[key]
        return plan


def _list_blocks(rows: RowArrays, most: int) -> torch.Tensor:
    blocks: torch.Tensor = rows.slots.new_full((most,), -1, dtype=torch.int32)
    if rows.blocks is not None:
        blocks[: len(rows.blocks)] = rows.blocks[:most]
    return blocks
