from hypothesis import given
from hypothesis import strategies as st

from foredraft.cache.pages import PagePool
from foredraft.ops.rows import PAGE_SIZE


def read(pool, tokens, drafted=0):
    table = pool.open(tokens)
    assert pool.grow(table, len(tokens))
    table.num_computed_tokens, table.num_draft_computed_tokens = (
        len(tokens),
        max(drafted, table.num_draft_computed_tokens),
    )
    pool.publish(table, tokens)
    return table


def test_full_pages_are_shared_up_to_the_first_difference():
    pool, tokens = PagePool(10), list(range(50))
    first = read(pool, tokens)
    second = pool.open([*tokens[:40], 99, *tokens[41:]])
    assert (second.pages, second.num_computed_tokens) == (first.pages[:2], 32)
    assert pool.open([99, *tokens[1:]]).pages == []
    pool.audit([first, second])


def test_the_last_token_is_always_read_again():
    pool, tokens = PagePool(10), list(range(32))
    read(pool, tokens)
    assert pool.open(tokens).num_computed_tokens == 16


def test_the_drafter_reuses_only_what_it_filled():
    pool, tokens = PagePool(4), list(range(50))
    pool.shrink(read(pool, tokens, drafted=40), 0)
    again = pool.open(tokens)
    assert (again.num_computed_tokens, again.num_draft_computed_tokens) == (48, 32)
    pool.shrink(again, 0)
    pool.shrink(read(pool, [7] * 64), 0)
    assert pool.open([7] * 64).num_draft_computed_tokens == 0


def test_the_oldest_prefix_is_evicted_from_its_end():
    pool, old, new = PagePool(6), [1] * 48, [2] * 32
    for tokens in (old, new, [3] * 32):
        pool.shrink(read(pool, tokens), 0)
    assert (pool.open([*old, 0]).num_computed_tokens, pool.open([*new, 0]).num_computed_tokens) == (32, 32)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4) | st.integers(0, 5) | st.none(), max_size=40))
def test_a_reused_page_always_holds_the_right_prefix(events):
    pool, tables, contents = PagePool(7), [], {}
    for event in events:
        if event is None:
            pool.forget_prefixes()
        elif isinstance(event, int):
            if tables:
                pool.shrink(tables.pop(event % len(tables)), 0)
        else:
            tokens = [token for token in event for _ in range(PAGE_SIZE)]
            tables.append(table := pool.open(tokens))
            assert all(contents[page] == event[: index + 1] for index, page in enumerate(table.pages))
            if pool.grow(table, len(tokens)):
                contents |= {page: event[: index + 1] for index, page in enumerate(table.pages)}
                table.num_computed_tokens = len(tokens)
                pool.publish(table, tokens)
        pool.audit(tables)
