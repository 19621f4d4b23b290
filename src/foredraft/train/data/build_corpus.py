"""The first phase of a run: fills the corpus until the prompts or the time run out, or it is large enough."""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from foredraft.checkpoints.files import read_json
from foredraft.data.files import refuse_taken
from foredraft.drafters.loading.identity import Identity
from foredraft.engine.step import Engine
from foredraft.errors import ForedraftError
from foredraft.runtime.core import Runtime
from foredraft.runtime.footprint import Planned
from foredraft.runtime.plan import plan_memory, plan_target
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import TOKEN_BYTES, Corpus, Sample
from foredraft.train.data.examples import EncodedExample, Encoder, Examples, is_held_out
from foredraft.train.data.generate import full_batch_config, generate_replies, recording_engine, store
from foredraft.train.files import FOLDER_FORMAT, agree, recorded_settings, write_json
from foredraft.train.settings import TrainSettings
from foredraft.train.trainer.distributed import Processes

MANIFEST = "corpus.json"
_DISK_SHARE = 0.8  # Without --disk, the corpus may take this share of the free space.
_ESTIMATED_FROM = 256  # The corpus's size is estimated from this many prompts.
_STATES_SHARE = 0.98  # The rest of the corpus's space is kept for replies without hidden states, which are far smaller.


@dataclass(frozen=True, kw_only=True)
class Quota:
    """Generation ends at the first of these limits."""

    seconds: float
    nbytes: float
    reply_tokens: float
    stored_reply_tokens: float
    """The limit once hidden states have filled their space. Further replies would slow training, so it is lower."""


class _Tally:
    """Counts a growing corpus against its quota. Each process assumes that the others add as much as it does."""

    def __init__(self, corpus: Corpus, quota: Quota, processes: int, *, has_states: bool) -> None:
        self.samples, self.nbytes = len(corpus.entries), corpus.nbytes
        self._tokens = sum(entry.reply_length for entry in corpus.entries)
        self._started = time.monotonic() - corpus.seconds / processes
        self._quota, self._processes = quota, processes
        self._states_room = _STATES_SHARE * quota.nbytes if has_states else math.inf
        self._keeps_states = has_states

    def fraction(self) -> float:
        """Returns how much of the quota is used."""
        quota, seconds = self._quota, time.monotonic() - self._started
        stored = min(self.nbytes / self._states_room, self._tokens / quota.stored_reply_tokens)
        return max(seconds / quota.seconds, self.nbytes / quota.nbytes, self._tokens / quota.reply_tokens, stored)

    def add(self, sample: Sample) -> Sample:
        """Returns the sample to store. If its states do not fit and generation must go on, it has none."""
        fits = self.nbytes + self._processes * sample.nbytes <= self._states_room
        self._keeps_states &= fits or self._tokens >= self._quota.stored_reply_tokens
        kept = sample if self._keeps_states else replace(sample, states=sample.states[:, :0])
        self.samples += self._processes
        self.nbytes += self._processes * kept.nbytes
        self._tokens += self._processes * (len(sample.tokens) - sample.reply_start)
        return kept


class CorpusBuilder:
    """Starts or resumes the corpus in the run's data folder. Its manifest records the settings that made it.

    Hidden states are stored only if the target runs on a CPU, where reading them is far faster than computing
    them again. A GPU computes them about as fast as a disk could deliver them.
    """

    def __init__(
        self, settings: TrainSettings, target: Planned, tokenizer: Tokenizer, examples: Examples, needed: list[int]
    ) -> None:
        """`needed` lists the layers whose hidden states the run trains on."""
        self._settings = settings
        self._folder = settings.data_folder
        self._target = target
        self._examples = examples
        generation = settings.generation
        self._encode = Encoder(
            tokenizer=tokenizer,
            max_tokens=generation.max_tokens,
            max_context=target.spec.context_limit(target.context),
            template_kwargs=generation.chat_template_kwargs,
        )
        stores, begun = not target.backend.accelerated, recorded_settings(self._folder / MANIFEST)
        layers = self._layers = begun.get("layers") if begun else needed if stores else []
        self.stored_layers = layers if isinstance(layers, list) and all(each in layers for each in needed) else []
        """The layers in those shards that have hidden states, unless the run needs any other."""
        self._recorded_layers = self.stored_layers if stores else []

    @property
    def complete(self) -> bool:
        """True if generation has finished and no sample has been deleted since."""
        manifest = self._folder / MANIFEST
        return manifest.is_file() and read_json(manifest).get("samples") == len(Corpus(self._folder).entries)

    def most_bytes(self) -> float:
        """Estimates the size of the corpus if every reply reached its length limit."""
        items = self._examples.items
        encoded = [self._encode(*numbered) for numbered in enumerate(items[:_ESTIMATED_FROM])]
        if not any(encoded):
            raise ForedraftError(
                f"The prompts leave no room for replies in {self._encode.max_context} tokens; raise --max-context."
            )
        tokens = sum(example.max_length for example in encoded if example) * len(items) / len(encoded)
        return tokens * (TOKEN_BYTES + 2 * len(self._recorded_layers) * self._target.spec.hidden_size)

    def disk_limit(self, reserve: float) -> float:
        """Returns the most bytes that the corpus may take, leaving `reserve` bytes free for training."""
        disk = next(folder for folder in (self._folder, *self._folder.absolute().parents) if folder.exists())
        free = shutil.disk_usage(disk).free + Corpus(self._folder).nbytes
        if (self._settings.disk_bytes or 0) + reserve > free:
            raise ForedraftError(
                f"Training needs {((self._settings.disk_bytes or 0) + reserve) / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
                f"are free at {disk}; make room, lower --disk, or choose another folder."
            )
        return self._settings.disk_bytes or _DISK_SHARE * (free - reserve)

    def open(self, identity: Identity) -> None:
        """Writes the manifest of a new corpus, or checks that the existing one was made with the same settings."""
        made = asdict(self._settings.generation) | {"prompts": self._examples.digest, "layers": self._layers}
        model = ("architecture", "hidden_size", "num_hidden_layers", "tokenizer", "weights")
        made |= {f"the model's {key}": getattr(identity, key) for key in model}
        if not (self._folder / MANIFEST).exists():
            refuse_taken(self._folder, ["shard-*.safetensors"])
        agree(self._folder / MANIFEST, made, "choose another folder, or go back to the earlier settings")

    def fill(self, processes: Processes, quota: Quota) -> None:
        """Generates the missing samples within the quota. Each process takes its share."""
        manifest, corpus = self._folder / MANIFEST, Corpus(self._folder)
        if processes.is_main and (record := read_json(manifest))["format"] != FOLDER_FORMAT:
            write_json(manifest, record | {"format": FOLDER_FORMAT})
        processes.barrier()
        tally = partial(_Tally, corpus, quota, processes.size, has_states=bool(self._recorded_layers))
        if not corpus.entries or tally().fraction() < 1:
            # The tally is begun once the target is loaded, since loading does not count as time.
            self._with_engine(lambda engine: store(self._samples(engine, corpus, tally(), processes), corpus))
        processes.barrier()
        if processes.is_main and (corpus := Corpus(self._folder)).split()[0]:
            write_json(manifest, read_json(manifest) | {"samples": len(corpus.entries)})
        processes.barrier()

    def _samples(self, engine: Engine, corpus: Corpus, tally: _Tally, processes: Processes) -> Iterator[Sample]:
        """Yields this process's share of the samples that the corpus lacks."""
        examples, have = self._examples.items, {entry.number for entry in corpus.entries}

        def encoded() -> Iterator[EncodedExample]:
            for number in range(processes.index, len(examples), processes.size):
                example = replace(examples[number], reply=None) if is_held_out(number) else examples[number]
                if number not in have and (ready := self._encode(number, example)):
                    yield ready

        for sample in generate_replies(engine, self._encode.tokenizer, encoded(), lambda: tally.fraction() >= 1):
            yield tally.add(sample)
            detail = f"{min(tally.samples, len(examples))} of {len(examples)} prompts, {tally.nbytes / 1e9:.2f} GB"
            processes.display.progress("Generating", max(tally.fraction(), tally.samples / len(examples)), detail)

    def _with_engine(self, work: Callable[[Engine], None]) -> None:
        """Loads the target for `work`. Nothing refers to the engine afterwards, so a GPU's memory is free again."""
        config = full_batch_config(self._settings.model, self._target)
        if self._recorded_layers:
            limits, source = config.limits(), self._target.source
            target, _ = plan_target(source, config.devices(), limits, quantize=self._target.quantize)
            work(recording_engine(target, plan_memory(target, limits), self._recorded_layers))
        else:
            with Runtime(config) as runtime:
                work(runtime.engine)
