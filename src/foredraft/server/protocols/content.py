"""Reads the parts of a message, in any protocol's names, as text."""

from foredraft.server.protocols.fields import Json, not_served

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "A recording"),
    **dict.fromkeys(("video", "video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file"), "A file"),
}


def as_parts(content: object) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]  # type: ignore[list-item]


def joined_text(content: object, param: str, *, refuses_attachments: bool = False) -> str:
    """Return the text of a string or of a list of parts. A note stands in place of an image, a recording or a file."""

    def text_of(part: object) -> str:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXTS:
                return text
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return text
            case {"type": "document", "source": {"type": "content", "content": inner}}:
                return "\n".join(map(text_of, as_parts(inner)))
            case {"type": "search_result", "title": str(title), "source": str(source), "content": inner}:
                return "\n".join([f"{title} ({source})", *map(text_of, as_parts(inner))])
            case {"type": "tool_reference", "tool_name": str(name)}:
                return available(name)
            case {"type": str(kind)} if kind in _ATTACHMENTS and not refuses_attachments:
                return f"[{_ATTACHMENTS[kind]} was left out here, because this model reads only text.]"
        raise not_served("Content", part, param)

    return "\n".join(map(text_of, as_parts(content)))


def available(name: str) -> str:
    """What the model is told of a tool that a search has found."""
    return f"The tool {name} can now be called."
