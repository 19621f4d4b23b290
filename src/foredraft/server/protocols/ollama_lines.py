"""The objects that make up a reply in Ollama's protocol."""

import time
from datetime import UTC, datetime

from foredraft.server.protocols.fields import Json

_FOR_EVER_SECONDS = 100 * 365 * 86_400


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, time.time() + _FOR_EVER_SECONDS), UTC).isoformat()


def line(model: str, content: str = "", *, is_chat: bool, **others: object) -> Json:
    """`others` are the thinking and the calls, which are left out if they are empty."""
    others = {key: value for key, value in others.items() if value}
    message = {"role": "assistant", "content": content, **others}
    text = {"message": message} if is_chat else {"response": content, **others}
    return {"model": model, "created_at": timestamp(time.time()), **text, "done": False}


def without_reply(model: str, reason: str, *, is_chat: bool) -> Json:
    """The answer to a request that only asks for a model to be loaded or unloaded."""
    return line(model, is_chat=is_chat) | {"done": True, "done_reason": reason}
