"""Writes a drafter in its method's published layout. What foredraft adds goes where other engines ignore it.

    config.json                    The fields that the method's authors publish. Under `foredraft`: `format` (1),
                                   `bits`, the `target`, and how `training` went.
    model.safetensors              The tensors in bf16, without the target's embedding and head. With 8 `bits`, a matrix
                                   NAME is int8, and its weights are NAME * NAME.row_scale[row] *
                                   NAME.column_scale[column].
    calibration/model.safetensors  A block drafter's previous-token head, if `dflash_config` has a `calibration_size`.
    shortlist.json                 Optional: the `tokens` of a reduced draft vocabulary (FR-Spec, arXiv 2502.14856).
    history.json                   Optional: the curves, as [blocks, seconds, value] points.
    second/                        For `d2sd`: the same files for the second drafter.

Other engines read only the first two, and only in 16 bits.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import CALIBRATION_WEIGHTS, CONFIG, SHORTLIST, WEIGHTS
from foredraft.checkpoints.safetensors import SCALE_SUFFIXES
from foredraft.data.files import write_bytes
from foredraft.drafters.block.dflash.calibration import CORRECT, MIX
from foredraft.drafters.loading.identity import FORMAT, OWN_SECTION, Identity
from foredraft.train.files import write_json, write_tensors


def write_checkpoint(
    folder: Path,
    config: Json,
    tensors: Mapping[str, torch.Tensor],
    *,
    target: Identity,
    draft_vocab: Sequence[int],
    training: Json,
    bits: int,
) -> None:
    """Writes the weights, the draft vocabulary and config.json, which records the target and the training settings.

    With `bits` = 8 the matrices are quantised, and everything else is stored in bf16. config.json is written last, so a
    folder that has one is complete.
    """
    files: defaultdict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        packed = bits == 8 and tensor.ndim == 2 and name.endswith(".weight")
        file = CALIBRATION_WEIGHTS if name.startswith((MIX, CORRECT)) else WEIGHTS
        files[file] |= pack(name, tensor.detach()) if packed else {name: tensor.bfloat16()}
    for file, stored in files.items():
        write_tensors(folder / file, stored, {"format": "pt"})
    write_bytes(folder / SHORTLIST, json.dumps({"tokens": sorted(draft_vocab)}, separators=(",", ":")).encode() + b"\n")
    own = {"format": FORMAT, "bits": bits, "target": asdict(target), "training": training}
    kept = {key: value for key, value in config.items() if key not in ("auto_map", "torch_dtype")}
    write_json(folder / CONFIG, kept | {"dtype": "bfloat16", OWN_SECTION: own})


def pack(name: str, matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    """Stores a matrix as 8-bit integers with a scale for each row and each column, which `PackedCheckpoint` reads."""
    columns = matrix.float().square().mean(0).sqrt().clamp_min(1e-12)
    rows = (matrix / columns).abs().amax(1).clamp_min(1e-12) / 127
    values = (matrix / columns / rows[:, None]).round().to(torch.int8)
    return {name: values, name + SCALE_SUFFIXES[0]: rows, name + SCALE_SUFFIXES[1]: columns}
