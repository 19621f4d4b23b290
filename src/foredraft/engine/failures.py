"""Keeps a drafter's failures from reaching the requests."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from foredraft.drafters.loading.custom import describe_error

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Failures:
    """Counts every failure of the drafter, and logs the first of each type."""

    def __init__(self) -> None:
        self.count = 0
        self.first: str | None = None
        self._logged: set[str] = set()

    def call(
        self, hook: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result | None:
        """Return what `hook` returns, or None if it raises an exception."""
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            self.report_error(error)
            return None

    def report_error(self, error: Exception) -> None:
        self.report(type(error).__name__, f"The drafter failed, and its drafts are dropped: {describe_error(error)}")

    def report(self, category: str, message: str) -> None:
        self.count += 1
        self.first = self.first or message
        if category not in self._logged:
            self._logged.add(category)
            logging.getLogger("foredraft").warning("%s", message)
