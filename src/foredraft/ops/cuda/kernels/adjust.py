"""Applies grammar masks, logit biases, `min_tokens` and the three penalties, in one copy of the logits."""

import torch
import triton
import triton.language as tl

from foredraft.ops.cuda.kernels.rank import load_logits, row_layout

_BLOCK = 1024


def adjust(
    logits: torch.Tensor,
    vocabulary: torch.Tensor | None,
    requests: torch.Tensor,
    paths: torch.Tensor,
    *,
    entries: torch.Tensor,
    bounds: torch.Tensor,
    penalties: torch.Tensor,
    too_early: torch.Tensor,
    masks: torch.Tensor | None,
    mask_rows: torch.Tensor | None,
    vocab_size: int,
) -> torch.Tensor:
    """Return the adjusted logits in float32. Row i belongs to `requests[i]`, and follows the tokens in `paths[i]`.

    Request r has `entries[bounds[r] : bounds[r + 1]]`, which are those of `sampling.edits.Edits`. `penalties` is
    [3, rows], for repetition, frequency and presence. `too_early` [rows] says where stop tokens are ruled out. `masks`
    has a bit for each token that a grammar allows, and `mask_rows` gives each row's mask or -1.
    """
    (rows, width), owners = logits.shape, len(bounds) - 1
    # This gives the entry of each request and token. It is never cleared, since a place counts only if its entry
    # belongs to the request and names the token.
    places = bounds.new_empty((owners, vocab_size), dtype=torch.int32)
    _place_entries[owners,](entries, bounds, places, VOCAB=vocab_size, BLOCK=_BLOCK)
    result = entries.new_empty((rows, width))
    _adjust[rows, triton.cdiv(width, _BLOCK)](
        *(logits, vocabulary, result, entries, places, masks),
        *(requests.contiguous(), paths.contiguous(), bounds, penalties, too_early, mask_rows, paths.shape[1]),
        **row_layout(logits, vocabulary),
        VOCAB=vocab_size,
        BLOCK=min(_BLOCK, triton.next_power_of_2(width)),
    )
    return result


@triton.jit(do_not_specialize=["entries", "bounds"])
def _place_entries(entries, bounds, places, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    request = tl.program_id(0).to(tl.int64)
    end = tl.load(bounds + request + 1)
    for start in range(tl.load(bounds + request), end, BLOCK):
        own = start + tl.arange(0, BLOCK)
        tokens = tl.load(entries + 4 * own, own < end, other=VOCAB).to(tl.int32)
        tl.store(places + request * VOCAB + tokens, own, tokens < VOCAB)


@triton.jit(
    do_not_specialize=[
        "entries",
        "masks",
        "requests",
        "paths",
        "bounds",
        "penalties",
        "too_early",
        "mask_rows",
        "depth",
    ]
)
def _adjust(
    logits, vocabulary, result, entries, places, masks, requests, paths, bounds, penalties, too_early, mask_rows, depth,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, VOCABULARY_STRIDE: tl.constexpr, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens, scores = load_logits(logits, vocabulary, row, columns, WIDTH, STRIDE, VOCABULARY_STRIDE)
    is_token = (tokens >= 0) & (columns < WIDTH)
    if masks is not None:
        mask = tl.load(mask_rows + row).to(tl.int64)
        words = tl.load(masks + mask * ((VOCAB + 31) // 32) + (tokens >> 5), is_token & (mask >= 0), other=-1)
        scores = tl.where((words >> (tokens & 31)) & 1 == 1, scores, -float("inf"))

    request = tl.load(requests + row)
    first, end = tl.load(bounds + request).to(tl.int32), tl.load(bounds + request + 1).to(tl.int32)
    place = tl.load(places + request * VOCAB + tokens, is_token & (first < end), other=-1)
    is_listed = (first <= place) & (place < end)
    entry = entries + 4 * tl.where(is_listed, place, 0)
    is_listed &= tl.load(entry, is_listed, other=-1).to(tl.int32) == tokens
    times = tl.load(entry + 1, is_listed, other=0)
    scores += tl.load(entry + 2, is_listed, other=0)
    flags = tl.load(entry + 3, is_listed, other=0).to(tl.int32)
    scores = tl.where((flags >= 2) & (tl.load(too_early + row) != 0), -float("inf"), scores)

    repetition = tl.load(penalties + row)
    frequency, presence = tl.load(penalties + rows + row), tl.load(penalties + 2 * rows + row)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        for step in range(depth):
            times += (tokens == tl.load(paths + row * depth + step).to(tl.int32)).to(tl.float32)
        scaled = scores * tl.where(scores > 0, 1 / repetition, repetition)
        scores = tl.where((times > 0) | (flags & 1 == 1), scaled, scores)
        scores -= tl.where(times > 0, frequency * times + presence, 0)
    tl.store(result + row * WIDTH + columns, scores, columns < WIDTH)
