"""The engine's side of `ModelDrafter.extend_pass`: it reserves the slots for a drafter's rows, and prices them."""

from collections.abc import Callable

from foredraft.cache.pages import PagePool
from foredraft.drafters.grow.drafter import PassExtension
from foredraft.engine.arrangement import Step
from foredraft.engine.budget import Mode
from foredraft.engine.drafting import Drafting
from foredraft.engine.prompts import Prompts


def ask_for_extension(step: Step, prompts: Prompts | None, drafting: Drafting, pool: PagePool) -> PassExtension | None:
    """Ask the drafter whether it wants rows of its own in the pass. If so, every row costs more."""
    if not (model := drafting.model):
        return None
    sampled = (*(prompts.ending if prompts else ()), *step.decoding)
    if not (requests := [request for request in sampled if request.params.speculate]):
        return None
    rows = 1 + min(step.padded_draft_rows(model.backend), step.drafts.max_rows if step.drafts else 0)

    # Rows after a prompt would replay its whole chunk in the recurrent layers, and a GPU would need memory for that.
    replays_prompt = prompts and prompts.ending and pool.transient and pool.transient.size.states

    def reserve(slots: Callable[[int], int]) -> bool:
        if step.budget.mode is Mode.PLAIN or (prompts and prompts.has_scores) or replays_prompt:
            return False
        return all(pool.grow(request.table, request.slots + rows - 1 + slots(rows)) for request in requests)

    contexts = (request.context for request in requests)
    extension = drafting.failures.call(model.extend_pass, contexts, len(requests) + step.draft_rows, reserve)
    if extension:
        step.budget.surcharge(lambda rows: drafting.failures.call(extension.extra_seconds, rows) or 0.0)
        if step.drafts and step.draft_rows:
            step.draft_rows = min(step.draft_rows, step.budget.select(drafting.path_probs(step.drafts, step.decoding)))
    return extension
