"""Tells callers apart, so that what the server keeps of one caller's text can never speed up another's request."""

import hashlib
import json

from starlette.datastructures import Headers
from starlette.types import Scope

from foredraft.server.middleware import offered_keys, origin_of
from foredraft.server.protocols.bodies import Body


def caller_scope(connection: Scope, body: Body) -> bytes:
    """A hash of all that identifies the sender of a request. Requests share cached text only if theirs are equal."""
    headers = Headers(scope=connection)
    keys = {*offered_keys(headers)} - {""} or {headers.get("authorization", "")}
    users = {str(user) for user in (body.user, body.safety_identifier) if user != ""}
    return hashlib.sha256(
        json.dumps([sorted(keys), *origin_of(connection), sorted(users), body.cache_salt]).encode()
    ).digest()
