"""A server drafts from other requests' text only if it was started with the flag for that."""

from serving import command

LOOKUP = ("--method", "lookup", "--draft-tokens", 4, "--threads", 1)


def steps(server, **extra):
    reply = server.complete(max_tokens=41, temperature=1, seed=3, extra={"ignore_eos": True, **extra})
    return 40 / reply.choices[0].speculation["tokens_per_step"]


def test_by_default_one_request_does_not_speed_up_another(target):
    with command(target, *LOOKUP) as server:
        assert steps(server) == steps(server) > 8
        replies = [server.complete("x" * 40, extra={"lookup_memory": False}) for _ in range(2)]
        assert replies[1].usage.prompt_tokens_details.cached_tokens == 32


def test_with_the_flag_it_does_unless_the_request_declines(target):
    with command(target, *LOOKUP, "--lookup-memory") as server:
        assert steps(server) == steps(server, lookup_memory=False) == steps(server, cache_prompt=False) > 8
        assert steps(server) == 8
