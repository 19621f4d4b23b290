"""The page's sections on every method of a suite, by temperature, concurrency and category."""

from collections.abc import Iterator, Sequence

from benchmarks.results.markdown import contender, listing, number, paragraph, ratio, sampling, speed, table
from benchmarks.results.record import Finished, Measured
from foredraft.bench.summary import Speed


def load_section(suite: Finished, picture: str) -> Iterator[str]:
    terms = suite.record.terms
    yield f"## {suite.title}"
    yield paragraph(f"""{terms.model.split("/")[-1]} in {terms.quantize or "16 bits"}. Speeds are tokens a second,
        summed over the requests, and in brackets is the ratio to `plain`. Throughput counts the time spent on prompts,
        and decode does not. At one request the bandwidth limit of plain decoding is {number(suite.limit)} tokens a
        second.""")
    yield f"![Decode speed at one request, and throughput under load]({picture})"
    for temperature, runs in suite.by_temperature().items():
        yield f"### {sampling(temperature)}"
        yield _by_concurrency(suite, runs)
        yield _losses(suite, runs)
        if "smc" in runs[0].names:
            yield "`smc` is [approximate](smc.md), so its text is not meant to equal `plain`'s."
        if temperature and suite.peers:
            yield "A peer draws its own random numbers, so its text is not compared."
        if categories := runs[0].categories():
            others = runs[0].names[1:]
            rows = (
                [name, speed(found["plain"].decode), *(ratio(found[other].decode, spread=False) for other in others)]
                for name, found in categories.items()
            )
            yield table(["Decode, one request", "`plain`, tokens/s", *map(contender, others)], rows)


def _by_concurrency(suite: Finished, runs: Sequence[Measured]) -> str:
    header = [
        "",
        *(f"{figure}, {run.concurrency} at once" for figure in ("Decode", "Throughput") for run in runs),
        "Tokens a step, alone",
        "Same text",
    ]
    return table(header, (_cells(suite, runs, name) for name in runs[0].names))


def _cells(suite: Finished, runs: Sequence[Measured], name: str) -> list[str]:
    rows = [run.rows()[name] for run in runs]
    comparable = name != "plain" and not (name in suite.peers and runs[0].temperature)

    def cell(figure: Speed | None) -> str:
        return speed(figure) if name == "plain" or not figure else f"{speed(figure)} ({ratio(figure, spread=False)})"

    return [
        contender(name),
        *(cell(suite.decode(row)) for row in rows),
        *(cell(row.throughput) for row in rows),
        f"{rows[0].tokens_per_step:.2f}" if rows[0].tokens_per_step else "",
        f"{sum(row.same_text for row in rows)} of {sum(row.replies for row in rows)}" if comparable else "",
    ]


def _losses(suite: Finished, runs: Sequence[Measured]) -> str:
    """Names the methods that `plain` beats, and the peers that beat `auto`."""
    sentences = []
    for run in runs:
        slower = [name for name, gain in _gains(run, "plain").items() if name not in suite.peers and gain < 1]
        ahead = [name for name, gain in _gains(run, "auto").items() if name in suite.peers and gain > 1]
        clauses = [f"`plain` beats {listing(map(contender, slower))}"] if slower else []
        clauses += [f"`auto` loses to {listing(ahead)}"] if ahead else []
        sentences += [f"at {run.concurrency}, {', and '.join(clauses)}"] if clauses else []
    return paragraph(f"Losses in throughput, however small: {'; '.join(sentences)}.") if sentences else ""


def _gains(run: Measured, baseline: str) -> dict[str, float]:
    speeds = {name: row.throughput for name, row in run.rows(baseline).items()}
    return {name: round(found.ratio.value, 2) for name, found in speeds.items() if found and found.ratio}
