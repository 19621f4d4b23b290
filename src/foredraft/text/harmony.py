"""The parser of a reply's layout."""

from foredraft.text.reply_parser import ReplyParser

reply_parser = ReplyParser
