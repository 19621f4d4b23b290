"""The bodies of /tokenize and /detokenize, which take the fields of both vLLM and llama.cpp."""

from pydantic import StrictInt

from foredraft.server.errors import ApiError
from foredraft.server.protocols.bodies import ChatBody
from foredraft.server.protocols.fields import Items, Json, Open


class TokenizeBody(Open):
    """With `messages`, its other fields are those of a chat completion."""

    model: str = ""
    prompt: str | None = None
    content: str | None = None
    """llama.cpp's name for the text. Under this name it gets no start token by default."""
    messages: Items[Json] | None = None
    add_special_tokens: bool | None = None
    add_special: bool | None = None
    return_token_strs: bool = False

    def source(self) -> str | ChatBody:
        if sum(each is not None for each in (self.prompt, self.content, self.messages)) != 1:
            raise ApiError(400, "Give exactly one of prompt, content and messages.", param="prompt")
        if self.messages is None:
            return self.prompt or self.content or ""
        return ChatBody.model_validate((self.model_extra or {}) | {"messages": self.messages})

    @property
    def adds_start(self) -> bool:
        flags = (self.add_special_tokens, self.add_special, self.content is None)
        return next(flag for flag in flags if flag is not None)


class DetokenizeBody(Open):
    model: str = ""
    tokens: Items[StrictInt]
