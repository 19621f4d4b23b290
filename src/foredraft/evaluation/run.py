"""An evaluation from start to end. A rerun answers only what is missing, and marks everything again."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from foredraft.bench.codec import to_json
from foredraft.bench.store import write_result
from foredraft.evaluation.answering import answer_all, plan, this_machine
from foredraft.evaluation.harness import Exam
from foredraft.evaluation.plot import draw
from foredraft.evaluation.replies import open_replies
from foredraft.evaluation.scores import Marked, Scores, score
from foredraft.evaluation.settings import Settings

SCORES, PLOT = "scores.json", "scores.png"


def evaluate(settings: Settings, folder: Path, watch: Callable[[Iterator[tuple[int, int]]], None]) -> Scores:
    """`watch` must use up the counts of replies that it is given."""
    exams = [Exam(name, file, settings.limit, settings.shots) for name, file in settings.tasks.items()]
    jobs, rows = plan(settings, {exam.name: exam.questions for exam in exams}), []
    with open_replies(folder) as replies:
        with closing(answer_all(settings, jobs, replies)) as counts:
            watch(counts)
        for exam in exams:
            marked = {}
            for spec in settings.methods:
                own = [replies.by_key[job.key] for job in jobs if job.spec is spec and job.task == exam.name]
                marked[spec.name] = Marked(own, exam.mark([reply.text for reply in own]))
            baseline = marked[settings.baseline]
            rows += [score(exam.name, name, own, baseline, settings.timed) for name, own in marked.items()]
        terms = {name: getattr(settings, name) for name in ("baseline", "temperature", "max_tokens", "seed", "shots")}
        scores = Scores(machine=this_machine(), rows=rows, **terms)
        write_result(folder / SCORES, to_json(scores, indent=1).encode())
        write_result(folder / PLOT, draw(scores))
    return scores
