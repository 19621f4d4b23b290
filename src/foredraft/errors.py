"""The one exception that users are meant to catch."""


class ForedraftError(Exception):
    """Something the user can put right. The message is one line that names the cause and the remedy."""
