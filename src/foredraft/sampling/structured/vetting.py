"""A program that compiles grammars on trial, under limits of time, memory and stack.

A grammar can make llguidance overflow its stack or run for minutes, and neither can be caught inside a process. This
program reads a `Trial` from each line of its input, and prints the grammar's definition or an error, all as JSON. Only
a definition that it has survived is compiled by the engine, which has a far larger stack.
"""

import json
import resource
import signal
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from foredraft.errors import ForedraftError
from foredraft.sampling.structured.definition import write_definition
from foredraft.sampling.structured.spec import GrammarSpec, Trial, unusable

_MOST_BYTES = 512 << 20
_STACK_BYTES = 2 << 20


class _Bytes:
    """A vocabulary of single bytes, which is quick to build. It has the model's size and its special tokens' names."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, special_tokens: Sequence[str], size: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [b"\xff" + name.encode() for name in ("<end of the trial>", *special_tokens)]
        self.tokens += [b""] * (size - len(self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(spec: GrammarSpec, table: LLTokenizer) -> dict[str, object]:
    started = time.process_time()
    try:
        definition = write_definition(spec)
        matcher = LLMatcher(table, definition, log_level=0, limits=LLParserLimits(**spec.parser_limits()))
        matcher.deep_copy().compute_bitmask()
        if matcher.is_error():
            raise unusable(matcher.get_error())
    except ForedraftError as error:
        return {"error": str(error)}
    except (ValueError, RecursionError) as error:
        return {"error": str(unusable(str(error)))}
    return {"definition": definition, "seconds": time.process_time() - started}


@lru_cache(maxsize=1)
def _table(special_tokens: Sequence[str], size: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(special_tokens, size)))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    compiler = ThreadPoolExecutor(1)
    for line in sys.stdin:
        trial = Trial(**json.loads(line))
        table = _table(tuple(trial.special_tokens), trial.vocab_size)
        with suppress(ValueError):  # macOS has no such limit, and there the time bounds the memory.
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        signal.setitimer(signal.ITIMER_PROF, trial.seconds)  # The signal's default action ends the process.
        outcome = compiler.submit(_compile, GrammarSpec(**json.loads(trial.spec)), table).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(f"\n{json.dumps(outcome)}", flush=True)  # Standard error shares the pipe, and may have begun a line.


if __name__ == "__main__":
    main()
