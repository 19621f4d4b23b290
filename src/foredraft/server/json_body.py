"""Parses and validates a request's JSON on another thread, so that a large body does not hold up the event loop."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError

from foredraft.errors import ForedraftError
from foredraft.server.errors import ApiError, as_api_error
from foredraft.server.settings import MAX_NESTING, ServerSettings

_Result = TypeVar("_Result")

_LARGE_BODY_BYTES = 1 << 18
_NOT_FIELDS = ("str", "int", "Tool", "Smc", "AllowedTools")


class Workers:
    """The threads that do a request's slow work. Large bodies have their own, so that small ones do not wait."""

    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(2), ThreadPoolExecutor(1)

    async def run(self, body_bytes: int, work: Callable[..., _Result], *arguments: object) -> _Result:
        pool = self._large if body_bytes > _LARGE_BODY_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(pool, work, *arguments)


class JsonRoute(APIRoute):
    """A route whose endpoint is a plain function of its `body`. FastAPI only describes the body in /openapi.json."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model = get_type_hints(self.endpoint)["body"]

        def answer(content: bytes, settings: ServerSettings) -> Response:
            try:
                response: Response = self.endpoint(model.model_validate(parse(content, settings)))
            except ValidationError as error:
                return _invalid(error).response()
            except ForedraftError as error:
                return as_api_error(error).response()
            return response

        async def handle(request: Request) -> Response:
            service, content = request.app.state.service, await request.body()
            response: Response = await service.workers.run(len(content), answer, content, service.settings)
            return response

        return handle


class Shape(NamedTuple):
    """What parsing a JSON text will cost."""

    nesting: int
    containers: int
    """The number of objects and lists."""
    commas: int


def measure(text: bytes) -> Shape:
    """Count the brackets and commas of a JSON text, ignoring those in strings."""
    import numpy as np  # A server that only passes small bodies on to its workers does without this.

    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    bare = codes[~np.logical_xor.accumulate(codes == ord('"'))] | 0x20  # Setting this bit turns [] into {}.
    opens = bare[(bare == ord("{")) | (bare == ord("}"))] == ord("{")
    nesting = np.where(opens, np.int8(1), np.int8(-1)).cumsum(dtype=np.int32).max(initial=0)
    return Shape(int(nesting), int(opens.sum()), int(np.count_nonzero(bare == ord(","))))


def parse(content: bytes, settings: ServerSettings) -> object:
    if b"\0" in content[:4]:  # Python's parser would accept this, but `measure` would miscount it.
        raise ApiError(400, "The body is UTF-16 or UTF-32; send it as UTF-8.")
    shape = measure(content)
    if shape.nesting > MAX_NESTING:
        raise ApiError(400, f"The JSON is nested more than {MAX_NESTING} deep; flatten it.")
    if shape.commas >= settings.max_values or shape.containers > settings.max_containers:
        raise ApiError(
            400,
            f"The JSON may have {settings.max_values} values, of which {settings.max_containers} may be objects or "
            "lists; send fewer, or raise --max-body-bytes.",
        )
    return _load(content)


def peek(content: bytes, settings: ServerSettings) -> object:
    """Parse a body for a field or two. Only a large one could cost much, and so only that is held to the limits."""
    return parse(content, settings) if len(content) > _LARGE_BODY_BYTES else _load(content)


def _load(content: bytes) -> object:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8 ({error}).") from None


def _invalid(error: ValidationError) -> ApiError:
    """Explain the deepest of the problems. Names of union members are left out of its location."""
    problem = max(error.errors(include_input=False)[:16], key=lambda each: len(each["loc"]))
    parts = (str(part) for part in problem["loc"])
    where = ".".join(part for part in parts if "[" not in part and part not in _NOT_FIELDS)[:200]
    return ApiError(400, f"{where or 'The body'}: {problem['msg']}.", param=where or None)
