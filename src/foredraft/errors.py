"""The one exception that users are meant to catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class ForedraftError(Exception):
    """Something the user can put right. The message is one line that names the cause and the remedy."""


@contextmanager
def needing_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ForedraftError(f"{purpose} needs {package}; run `pip install 'foredraft[{extra}]'`.") from None
