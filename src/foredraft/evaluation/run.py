"""Runs an evaluation. A rerun generates only the missing replies, and grades all of them again."""

from collections.abc import Callable, Generator
from pathlib import Path

from foredraft.checkpoints.files import read_json
from foredraft.data.files import locked, refuse_taken, write_bytes
from foredraft.data.journal import Journal, to_json
from foredraft.errors import ForedraftError
from foredraft.evaluation.answering import answer, check_room, plan, this_machine
from foredraft.evaluation.harness import Exam
from foredraft.evaluation.plot import draw
from foredraft.evaluation.scores import FORMAT, Graded, Reply, Scores, score
from foredraft.evaluation.settings import EvalSettings

REPLIES, SCORES, PLOT = "replies.jsonl", "scores.json", "scores.png"

Progress = Callable[[Generator[tuple[int, int], None, None]], None]
"""Runs a generator of (done, total) counts to its end, and shows them."""


def evaluate(settings: EvalSettings, folder: Path, progress: Progress) -> Scores:
    """Generate and grade every contender's replies, and write the scores and their plot to `folder`."""
    exams = [Exam(name, file, settings.limit, settings.shots) for name, file in settings.tasks.items()]
    questions, rows = {exam.name: exam.questions for exam in exams}, []
    with locked(folder):
        journal = Journal(folder / REPLIES, Reply, FORMAT)
        if not journal.records:
            refuse_taken(folder, (SCORES, PLOT))
            check_room(settings.methods)  # Planning downloads the weights.
        elif (folder / SCORES).exists() and not _are_scores(folder / SCORES):
            raise ForedraftError(f"{folder / SCORES} was not written by this command; move it, or choose another --out")
        jobs = plan(settings, questions)
        progress(answer(settings, jobs, journal))
        replies = {reply.key: reply for reply in journal.records}
        for exam in exams:
            graded = {}
            for spec in settings.methods:
                own = [replies[job.key] for job in jobs if job.spec is spec and job.task == exam.name]
                graded[spec.name] = Graded(own, exam.grade([reply.text for reply in own]))
            baseline = graded[settings.baseline]
            rows += [score(exam.name, name, own, baseline, settings.timed) for name, own in graded.items()]
        terms = {name: getattr(settings, name) for name in ("baseline", "temperature", "max_tokens", "seed", "shots")}
        scores = Scores(machine=this_machine(), rows=rows, **terms)
        write_bytes(folder / SCORES, to_json(scores, indent=1).encode())
        write_bytes(folder / PLOT, draw(scores))
    return scores


def _are_scores(path: Path) -> bool:
    try:
        return read_json(path).keys() >= {"format", "machine", "baseline", "rows"}
    except ForedraftError:
        return False
