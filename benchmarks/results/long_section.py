"""The page's section on a long context."""

from collections.abc import Iterator

from benchmarks.results.markdown import contender, paragraph, ratio, speed, table
from benchmarks.results.record import Finished

_HEADER = ("", "Decode, tokens/s", "Ratio", "Prompt, tokens/s", "Ratio", "First token, s", "Tokens a step", "Same text")


def long_section(suite: Finished) -> Iterator[str]:
    [run] = suite.runs
    yield f"## {suite.title}"
    yield paragraph(f"""One greedy request in 16 bits, with prompts of {run.mean_prompt_tokens():,.0f} tokens on
        average. Each strings together the prompts of one of the two longest categories, and asks for all answers.""")
    rows = (
        [
            contender(name),
            speed(row.decode),
            ratio(row.decode),
            speed(row.prompt),
            ratio(row.prompt),
            f"{row.first_token.p50:.1f}" if row.first_token else "",
            f"{row.tokens_per_step:.2f}" if row.tokens_per_step else "",
            f"{row.same_text} of {row.replies}" if name != "plain" else "",
        ]
        for name, row in run.rows().items()
    )
    yield table(_HEADER, rows)
