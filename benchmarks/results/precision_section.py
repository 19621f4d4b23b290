"""The page's headline: one greedy request at each precision, beside the peers."""

from collections.abc import Iterator, Sequence

from benchmarks.results.markdown import bullets, contender, listing, number, paragraph, ratio, speed, table
from benchmarks.results.record import Finished, Measured
from foredraft.bench.summary import Row

_HEADER = (
    "Weights",
    "Contender",
    "Decode, tokens/s",
    "Ratio",
    "Prompt, tokens/s",
    "Ratio",
    "Tokens a step",
    "Same text as its own plain",
    "As 16-bit `plain`",
)


def precision_section(suites: Sequence[Finished], picture: str) -> Iterator[str]:
    reference = next((each.runs[0] for each in suites if not each.record.terms.quantize and _has_plain(each)), None)
    yield "## One request"
    yield bullets(filter(None, map(_verdict, suites)))
    yield table(_HEADER, (row for suite in suites for row in _rows(suite, reference)))
    yield paragraph("""Decoding is greedy. Each block of rows is a run of its own, so compare within a block. A ratio is
        to the figure in bold: the block's fastest llama.cpp setting, or without llama.cpp its fastest peer.
        The engines round and quantise differently, so equal bits do not mean equal weights or equal text.""")
    yield f"![Decode and prompt speed at each precision, with the bandwidth limit]({picture})"
    if compared := [suite for suite in suites if _has_plain(suite)]:
        yield from _limits(compared)
        yield from _categories(compared)


def _has_plain(suite: Finished) -> bool:
    return "plain" in suite.runs[0].names


def _best_peer(suite: Finished, figure: str) -> str | None:
    rows = suite.runs[0].rows()
    rivals = [name for name, peer in suite.peers.items() if peer.engine == "llama.cpp"] or suite.peers
    speeds = {name: found.tokens_per_second.value for name in rivals if (found := getattr(rows[name], figure))}
    return max(speeds, key=speeds.__getitem__, default=None)


def _verdict(suite: Finished) -> str | None:
    [run] = suite.runs
    decoder, reader = _best_peer(suite, "decode"), _best_peer(suite, "prompt")
    if not (decoder and reader):
        return None
    decode, prompt = run.rows(decoder)["auto"].decode, run.rows(reader)["auto"].prompt
    return f"""**{suite.title}:** `auto` decodes at {ratio(decode, spread=False)} the speed of {decoder}, and reads
        prompts at {ratio(prompt, spread=False)} {"its speed" if reader == decoder else f"that of {reader}"}.
        {_losses(suite)}"""


def _losses(suite: Finished) -> str:
    rows = suite.runs[0].rows("auto")
    return " ".join(
        f"{name} {verb} faster than `auto` ({found.ratio.value:.2f}x)."
        for name in suite.peers
        for verb, found in (("decodes", rows[name].decode), ("reads prompts", rows[name].prompt))
        if found and found.ratio and found.ratio.value > 1
    )


def _rows(suite: Finished, reference: Measured | None) -> Iterator[list[str]]:
    [run] = suite.runs
    for position, (name, row) in enumerate(run.rows().items()):
        plain = _own_plain(suite, name)
        yield [
            "" if position else suite.title,
            contender(name),
            *_speed_cells(suite, name, "decode"),
            *_speed_cells(suite, name, "prompt"),
            f"{row.tokens_per_step:.2f}" if row.tokens_per_step else "",
            _same(run, name, run, plain) if plain else "",
            _same(run, name, reference, "plain") if reference and (run, name) != (reference, "plain") else "",
        ]


def _speed_cells(suite: Finished, name: str, figure: str) -> list[str]:
    best = _best_peer(suite, figure)
    found = getattr(suite.runs[0].rows(best)[name], figure)
    if name == best:
        return [f"**{speed(found)}**", "1.00x"]
    return [speed(found), ratio(found) if best else ""]


def _own_plain(suite: Finished, name: str) -> str | None:
    """The contender that is this one without speculation, if it is another and it ran."""
    if name not in suite.peers:
        return "plain" if name != "plain" and _has_plain(suite) else None
    own = suite.peers[name]
    plain = (other for other, peer in suite.peers.items() if peer.engine == own.engine and not peer.speculative)
    return next(plain, None) if own.speculative else None


def _same(run: Measured, name: str, other_run: Measured, other: str) -> str:
    ours, theirs = run.texts(name), other_run.texts(other)
    shared = ours.keys() & theirs.keys()
    return f"{sum(ours[key] == theirs[key] for key in shared)} of {len(shared)}" if shared else ""


def _limits(suites: Sequence[Finished]) -> Iterator[str]:
    def cells(suite: Finished) -> list[str]:
        rows = suite.runs[0].rows()
        decodes = (rows[name].decode for name in ("plain", "auto"))
        shares = [f"{decode.tokens_per_second.value / suite.limit:.0%}" if decode else "" for decode in decodes]
        sizes = f"{suite.bandwidth / 1e9:.1f}", f"{suite.pass_bytes / 1e9:.2f}", number(suite.limit)
        return [suite.title, *sizes, *shares]

    yield "### The bandwidth limit"
    yield paragraph("""Plain decoding reads every weight once for each token, so it can make no more tokens a second
        than the memory's bandwidth over the weights' bytes. Speculation gets past that by making several tokens from
        one reading. The bytes are foredraft's; a peer's differ a little.""")
    header = "Weights", "Read bandwidth, GB/s", "A pass reads, GB", "Limit, tokens/s", "`plain` reaches", "`auto`"
    yield table(header, map(cells, suites))


def _categories(suites: Sequence[Finished]) -> Iterator[str]:
    columns = [{name: rows["auto"] for name, rows in suite.runs[0].categories().items()} for suite in suites]
    if not (names := sorted(set().union(*columns))):
        return
    rows = [
        [name, *(ratio(each[name].decode, spread=False) if name in each else "" for each in columns)] for name in names
    ]
    overall = ["**All**", *(ratio(suite.runs[0].rows()["auto"].decode) for suite in suites)]
    yield "### `auto` against `plain`, by category"
    yield table(["Decode", *(suite.title for suite in suites)], [*rows, overall])
    slowest = [
        f"{worst} in {suite.title}" for suite, each in zip(suites, columns, strict=True) if (worst := _slowest(each))
    ]
    if slowest:
        yield paragraph(f"`auto` does worst on {listing(slowest)}.")


def _slowest(rows: dict[str, Row]) -> str | None:
    ratios = {name: row.decode.ratio.value for name, row in rows.items() if row.decode and row.decode.ratio}
    name = min(ratios, key=ratios.__getitem__, default=None)
    return name and f"{name} ({ratios[name]:.2f}x)"
