"""The client, inside vLLM, of the drafter's process. If that process fails, vLLM goes on decoding without drafts."""

import contextlib
import itertools
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Generic, TypeVar

from foredraft.errors import ForedraftError
from foredraft.vllm_plugin.messages import Changes, Drafts, Failure, Job, Ready, Start
from foredraft.vllm_plugin.placement import Placement, place
from foredraft.vllm_plugin.planner import Planner
from foredraft.vllm_plugin.settings import PluginSettings

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Key = TypeVar("Key", bound=Hashable)

_COMMAND = (sys.executable, "-P", "-m", "foredraft.vllm_plugin.drafter_main")
_VLLM_THREAD_SETTINGS = ("LD_PRELOAD", "OMP_", "GOMP_", "KMP_")
_STUCK_SECONDS = 60.0

_log = logging.getLogger("vllm.foredraft")  # A child of vLLM's logger, so that it appears in vLLM's log.


@dataclass(frozen=True)
class _Known:
    """What the drafter knows of a sequence. Numbers are never reused, so a draft cannot reach the wrong request."""

    number: int
    length: int


class DrafterClient(Generic[Key]):
    """Starts the drafter's process and sends it one job at a time. After start-up, only `collect` blocks.

    The time that each job took is reported to the planner. `may_share(key)` says whether a sequence may use the prefix
    cache.
    """

    def __init__(self, start: Start, planner: Planner, may_share: Callable[[Key], bool]) -> None:
        self._deadline = start.settings.deadline
        self._planner = planner
        self._may_share = may_share
        self._numbers = itertools.count()
        self._known: dict[Key, _Known] = {}
        self._job: dict[Key, _Known] = {}
        self._late_since: float | None = None
        self._misses = 0

        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(start.placement),
            )
        self._outbox: SimpleQueue[Start | Changes | Job | None] = SimpleQueue()
        self._inbox: SimpleQueue[Ready | Drafts | Failure] = SimpleQueue()
        self.close = weakref.finalize(self, _stop, self._process, self._outbox)
        for carry, queue in ((_send_all, self._outbox), (_receive_all, self._inbox)):
            threading.Thread(target=carry, args=(ours, queue), name="foredraft-pipe", daemon=True).start()

        self._outbox.put(start)
        if isinstance(answer := self._inbox.get(), Failure):
            self.close()
            where = f" on {start.placement.name}" if start.placement.gpu else ""
            raise ForedraftError(f"The drafter did not start{where}: {answer.reason}")
        assert isinstance(answer, Ready)
        where = answer.backend.replace("cuda", start.placement.name, 1)
        _log.info("Drafting with %s in process %d, on %s.", start.settings.draft, self.pid, where)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def ready(self) -> bool:
        """True if the drafter is alive and had no unfinished job at the last `collect`."""
        return self.close.alive and not self._job

    def sync(self, sequences: Mapping[Key, Sequence[int]]) -> None:
        """Sends the drafter what has changed in the running sequences since the last call.

        A sequence may only grow. One that is left out of a call is closed, and starts anew if it returns.
        """
        if not self.close.alive:
            return
        changes = Changes([self._known.pop(key).number for key in self._known.keys() - sequences.keys()], {}, {})
        for key, tokens in sequences.items():
            if (known := self._known.get(key)) is None:
                known = _Known(next(self._numbers), 0)
                changes.opened[known.number] = self._may_share(key)
            if len(tokens) > known.length:
                changes.extended[known.number] = list(tokens[known.length :])
                self._known[key] = _Known(known.number, len(tokens))
        if changes.closed or changes.extended:
            self._outbox.put(changes)

    def submit(self, lengths: Mapping[Key, int]) -> bool:
        """Asks for drafts of these lengths without waiting. Returns True if a job was sent."""
        wanted = {key: length for key, length in lengths.items() if length > 0}
        if not (wanted and self.ready):
            return False
        self._job = {key: self._known[key] for key in wanted}
        self._outbox.put(Job({self._known[key].number: length for key, length in wanted.items()}))
        return True

    def collect(self) -> dict[Key, list[int]]:
        """Waits until the deadline for the job's drafts, and returns those whose sequences have not changed since.

        Once a job has missed its deadline, later calls only check for it and do not wait.
        """
        try:
            answer = self._inbox.get(block=bool(self._job) and self._late_since is None, timeout=self._deadline)
        except Empty:
            if self._job:
                self._note_lateness()
            return {}
        if isinstance(answer, Failure):
            self._give_up(answer.reason)
            return {}
        assert isinstance(answer, Drafts)
        job, self._job, self._late_since = self._job, {}, None
        if answer.tokens and answer.seconds is not None:
            self._planner.record_pass(len(answer.tokens), answer.seconds / max(map(len, answer.tokens.values())))
        current = {key: known.number for key, known in job.items() if self._known.get(key) == known}
        return {key: answer.tokens[number] for key, number in current.items() if number in answer.tokens}

    def _note_lateness(self) -> None:
        if self._late_since is None:
            self._late_since = time.monotonic()
            self._misses += 1
            if self._misses.bit_count() == 1:
                _log.warning(
                    "The drafter missed its deadline of %g s (miss %d); decoding without drafts until it answers.",
                    self._deadline,
                    self._misses,
                )
        elif time.monotonic() - self._late_since > _STUCK_SECONDS:
            self._give_up(f"it has not answered for {_STUCK_SECONDS:g} s")

    def _give_up(self, reason: str) -> None:
        if self.close.alive:
            _log.warning("The drafter failed (%s); decoding without drafts until vLLM is restarted.", reason)
        self.close()
        self._known, self._job = {}, {}


def describe_target(config: "VllmConfig", settings: PluginSettings) -> Start:
    """Builds the first message to the drafter's process from vLLM's config."""
    model = config.model_config
    if settings.device == "cpu" and config.device_config.device_type == "cuda":
        _log.info("The drafter runs on CPU cores, which may not keep up with a GPU; draft_device gives it one.")
    return Start(
        settings=settings,
        placement=place(settings, config),
        tokenizer=model.tokenizer,
        tokenizer_revision=model.tokenizer_revision,
        vocabulary=model.get_vocab_size(),
        max_requests=config.scheduler_config.max_num_seqs,
        max_context=model.max_model_len,
        max_draft_tokens=config.speculative_config.num_speculative_tokens,
    )


def _environment(placement: Placement) -> dict[str, str]:
    """Returns the environment without vLLM's OpenMP settings, which would bind the drafter to the target's cores.

    The process sees no GPU but its own, so no library in it can make a CUDA context on the target's.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_VLLM_THREAD_SETTINGS)}
    return inherited | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": placement.gpu}


def _send_all(pipe: Connection, outbox: SimpleQueue[object]) -> None:
    """Sends the queued messages. It runs on its own thread, since a stuck drafter would fill the pipe and block it."""
    with contextlib.suppress(OSError):
        for message in iter(outbox.get, None):
            pipe.send(message)


def _receive_all(pipe: Connection, inbox: SimpleQueue[object]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv())
    inbox.put(Failure("its process ended"))


def _stop(process: subprocess.Popen[bytes], outbox: SimpleQueue[Start | Changes | Job | None]) -> None:
    outbox.put(None)
    process.kill()
    process.wait()
