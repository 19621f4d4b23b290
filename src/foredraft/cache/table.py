"""One sequence's pages."""

from dataclasses import dataclass, field

from foredraft.ops.rows import PAGE_SIZE


@dataclass
class PageTable:
    """One sequence's share of the cache. Slots past the filled lengths are scratch, so a rollback costs nothing."""

    pages: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    """How many tokens have their keys and values in the target's cache."""
    num_draft_computed_tokens: int = 0
    """The same for the drafter, which may lag."""
    digests: list[bytes] = field(default_factory=list)
    """For each full page, a hash of the scope, of all tokens up to its end and of the pool's lookahead."""
    num_tokens: int = 0
    """How many tokens the sequence has committed. Any slots beyond those are for drafts."""
    scope: bytes | None = b""
    """Its pages are shared only with tables of the same scope. With None, nothing of it outlasts it."""

    @property
    def capacity(self) -> int:
        return len(self.pages) * PAGE_SIZE


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)
