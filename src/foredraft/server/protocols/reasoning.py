"""The many fields by which clients switch reasoning, set its effort and limit its tokens."""

from foredraft.server.protocols.fields import Json


def reasoning_fields(fields: Json) -> Json:
    """Return the `reasoning_effort` and `thinking_token_budget` that a request has given under other names."""
    found: Json = {}
    match fields:
        case {"reasoning": {"effort": str(effort)}} | {"output_config": {"effort": str(effort)}}:
            found["reasoning_effort"] = effort
        case {"think": str(effort)}:
            found["reasoning_effort"] = effort
    match fields:
        case {"thinking": {"budget_tokens": budget}} | {"reasoning": {"max_tokens": budget}} if budget is not None:
            found["thinking_token_budget"] = budget
    return found


def reasoning_switch(fields: Json, effort: str | None) -> bool | None:
    """Whether a request wants reasoning, or None if it does not say. A switch counts for more than an effort."""
    match fields:
        case {"enable_thinking": bool(on)} | {"think": bool(on)} | {"thinking": bool(on)}:
            return on
        case {"reasoning": {"enabled": bool(on)}}:
            return on
        case {"thinking": {"type": str(kind)}}:
            return kind != "disabled"
        case {"reasoning": {"max_tokens": int(budget)}}:
            return budget != 0
    return None if effort is None else effort != "none"
