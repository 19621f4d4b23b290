"""Shows the progress of a benchmark, an evaluation or a file of prompts."""

import time
from collections.abc import Generator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from foredraft.cli.terminal import notify


def show_progress(
    counts: Generator[tuple[int, int], None, None], *, title: str, unit: str, line_seconds: float = 0
) -> None:
    """Consume pairs of (done, total), and show each as a bar on a terminal or else as a line, `line_seconds` apart.

    The bar is drawn only when a pair arrives, so that it takes no time from a measurement and follows any download's.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, speed_estimate_period=3600)
    task, due = progress.add_task(title, total=None), 0.0
    try:
        for done, total in counts:
            if console.is_interactive:
                progress.start()
                progress.update(task, completed=done, total=total, refresh=True)
            elif done < total and time.monotonic() >= due:
                due = time.monotonic() + line_seconds
                notify(f"{unit} {done + 1} of {total}")
    finally:
        progress.live.stop()
        counts.close()
