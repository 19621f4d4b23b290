"""Shortens long sequences to a window, for a small model that has the target's vocabulary."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context
from foredraft.drafters.small.window import DRAFT_ROOM, WindowCache


class Excerpts:
    """An excerpt is a `Context` that the model runs in place of a long one: its first token and its latest ones.

    Excerpts write only to pages of their own. Those that the small model shares with the target thus always hold what
    a reading of the whole text gives, which SMC-SD needs to repeat a seed's reply.
    """

    def __init__(self, cache: WindowCache) -> None:
        self.cache = cache
        self._known: WeakKeyDictionary[Context, tuple[Context, int]] = WeakKeyDictionary()  # with the tokens copied

    def of(self, contexts: Iterable[Context]) -> dict[Context, Context]:
        """Up-to-date excerpts of the long sequences, with slots for their drafts, as far as there is room."""
        excerpts = {each: self._updated(each) for each in contexts if self._is_long(each)}
        busy = set(excerpts.values())
        return {
            context: excerpt
            for context, excerpt in excerpts.items()
            if self.cache.reserve(excerpt, len(excerpt.tokens) + context.free_slots - 1, busy)
        }

    def publish(self, excerpts: Collection[Context]) -> None:
        """Offer what the model has computed to later excerpts. Tokens that the host has not read do not count."""
        for each in excerpts:
            each.table.num_draft_computed_tokens = min(each.table.num_draft_computed_tokens, len(each.tokens))
            self.cache.mark_computed(each, each.table.num_draft_computed_tokens)

    def _is_long(self, context: Context) -> bool:
        """A reply that outgrows the window is read whole for a while longer, as starting again costs a prefill."""
        window = self.cache.window
        longest = min(2 * window, self.cache.decoder.config.max_positions - DRAFT_ROOM)
        return len(context.prompt) > window or len(context.tokens) > max(window, longest)

    def _updated(self, context: Context) -> Context:
        if context not in self._known:
            self._known[context] = replace(context, tokens=[], table=PageTable(scope=context.prefix_scope)), 0
        excerpt, copied = self._known[context]
        excerpt.tokens += context.tokens[copied:]
        excerpt.in_flight = context.in_flight
        self._known[context] = excerpt, len(context.tokens)
        self.cache.open(excerpt)
        return excerpt
