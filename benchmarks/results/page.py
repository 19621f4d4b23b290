"""Puts the page together from whichever suites have finished."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.results.load_section import load_section
from benchmarks.results.long_section import long_section
from benchmarks.results.markdown import bullets, listing, paragraph
from benchmarks.results.method_section import method_section
from benchmarks.results.plots import draw_loads, draw_precisions
from benchmarks.results.precision_section import precision_section
from benchmarks.results.record import Finished, read_finished
from benchmarks.results.suites import SUITES
from foredraft.errors import ForedraftError


def write_page(out: Path, page: Path) -> None:
    """Writes `page`, and its pictures to the folder `images` beside it."""
    suites = [found for name, suite in SUITES.items() if (found := read_finished(out / name, suite.title))]
    if not suites:
        raise ForedraftError(f"no suite has finished in {out}, so {page} is left as it was")

    def of_kind(kind: str) -> list[Finished]:
        return [suite for suite in suites if SUITES[suite.name].kind == kind]

    def picture(name: str, png: bytes) -> str:
        link = f"images/results-{name}.png"
        (page.parent / link).parent.mkdir(parents=True, exist_ok=True)
        (page.parent / link).write_bytes(png)
        return link

    blocks = [*_opening(suites)]
    if precisions := of_kind("precision"):
        blocks += precision_section(precisions, picture("precision", draw_precisions(precisions)))
    for suite in of_kind("load"):
        blocks += load_section(suite, picture(suite.name, draw_loads(suite)))
    for suite in of_kind("long"):
        blocks += long_section(suite)
    blocks += method_section(suites)
    page.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")


def _opening(suites: Sequence[Finished]) -> Iterator[str]:
    yield "# Results"
    yield paragraph("""[`make bench`](bench.md#the-results-page) writes this page, so edits to it are lost. The samples
        are small and the machine is one CPU: [the last section](#how-it-was-measured) gives the sizes, the hardware and
        the peers' flags.""")
    gaps = []
    if unfinished := [f"`{name}`" for name in SUITES if name not in {suite.name for suite in suites}]:
        gaps.append(f"Not shown, because they have not finished: {listing(unfinished)}.")
    if built_in := [f"`{suite.name}`" for suite in suites if not suite.record.terms.source]:
        gaps.append(
            f"The built-in prompts, which are short and model-written, replace Spec-Bench in {listing(built_in)}."
        )
    for suite in suites:
        gaps += [f"`{suite.name}` leaves out {name}: {why}." for name, why in suite.record.terms.missing.items()]
    yield bullets(gaps)
