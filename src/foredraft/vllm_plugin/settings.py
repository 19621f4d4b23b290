"""The plugin's settings, which users give in vLLM's `additional_config` under the key "foredraft"."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from foredraft.errors import ForedraftError
from foredraft.params import check_int, check_text


@dataclass(frozen=True, kw_only=True)
class PluginSettings:
    """The field names are the keys that users write. docs/vllm.md describes each."""

    draft: str = ""
    device: str = "cpu"
    """Users may also call it `draft_device`, as the engine does. A GPU that vLLM leaves idle may be somebody else's."""
    cores: Sequence[int] | None = None
    threads: int | None = None
    cache_tokens: int | None = None
    deadline: float = 1.0
    """The most seconds that a step waits for drafts."""
    adaptive: bool = True
    """True if measured times decide the draft length and whether to overlap."""

    def __post_init__(self) -> None:
        check_text("draft", self.draft)
        if not (isinstance(self.device, str) and re.fullmatch("cpu|cuda(:[0-9]{1,4})?", self.device)):
            raise ForedraftError(f"There is no draft_device {self.device!r}; use cpu, cuda or cuda:N.")
        if self.cores is not None:
            if not isinstance(self.cores, list | tuple) or not self.cores:
                raise ForedraftError(f"cores must be a list of CPU numbers such as [2, 3], not {self.cores!r}.")
            for core in self.cores:
                check_int("each of cores", core, 0, (os.cpu_count() or 1) - 1)
        if self.threads is not None:
            check_int("threads", self.threads, 1, 1024)
        if self.cache_tokens is not None:
            check_int("cache_tokens", self.cache_tokens, 1)
        if type(self.deadline) not in (int, float) or not 0 < self.deadline <= 60:
            raise ForedraftError(f"deadline must be above 0 and at most 60 seconds, not {self.deadline!r}.")
        if not isinstance(self.adaptive, bool):
            raise ForedraftError(f"adaptive must be true or false, not {self.adaptive!r}.")


def read_settings(additional_config: object, *, needs_draft: bool) -> PluginSettings:
    given = additional_config.get("foredraft", {}) if isinstance(additional_config, Mapping) else {}
    names = [*(field.name for field in fields(PluginSettings)), "draft_device"]
    if not isinstance(given, Mapping):
        raise ForedraftError(f"additional_config['foredraft'] must be a dict with any of {', '.join(names)}.")
    if "device" in given and "draft_device" in given:
        raise ForedraftError("device is another name for draft_device; set only one of them.")
    for name in given:
        if name not in names:
            raise ForedraftError(f"additional_config['foredraft'] has no setting {name!r}; use {', '.join(names)}.")
    if needs_draft and not given.get("draft"):
        raise ForedraftError('No drafter is named; set additional_config to {"foredraft": {"draft": "MODEL"}}.')
    return PluginSettings(**{"device" if name == "draft_device" else name: value for name, value in given.items()})
