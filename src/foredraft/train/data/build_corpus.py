"""The first phase of a run: fills the corpus until the prompts, the time or the disk space run out."""

import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from foredraft.checkpoints.fields import section
from foredraft.checkpoints.files import read_json
from foredraft.data.files import refuse_taken
from foredraft.drafters.loading.identity import Identity
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.params import check_quantize
from foredraft.runtime.devices import DeviceConfig
from foredraft.runtime.footprint import Limits
from foredraft.runtime.plan import plan_memory, plan_target
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Corpus
from foredraft.train.data.examples import EncodedExample, Encoder, Examples, is_held_out
from foredraft.train.data.generate import BATCH, generate_replies, store
from foredraft.train.files import agree, check_format, write_json
from foredraft.train.settings import TrainSettings
from foredraft.train.trainer.distributed import Processes

MANIFEST = "corpus.json"
_DISK_SHARE = 0.8  # Without --disk, the corpus may take this share of the free space.
_ESTIMATED_FROM = 256  # The corpus's size is estimated from this many prompts.


class CorpusBuilder:
    """Starts or resumes the corpus in `folder`. Its manifest records the settings that made it."""

    def __init__(
        self, settings: TrainSettings, folder: Path, target: ModelSource, tokenizer: Tokenizer, examples: Examples
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._target = target
        self._examples = examples
        generation = settings.generation
        self._encode = Encoder(
            tokenizer=tokenizer,
            max_tokens=generation.max_tokens,
            max_context=min(generation.max_context, target.config.max_positions),
            template_kwargs=generation.chat_template_kwargs,
        )

    @property
    def complete(self) -> bool:
        """True if generation has finished and no sample has been deleted since."""
        manifest = self._folder / MANIFEST
        return manifest.is_file() and read_json(manifest).get("samples") == len(Corpus(self._folder).entries)

    def layers(self, needed: list[int]) -> list[int]:
        """Returns the layers whose hidden states to store. An existing corpus keeps any superset of `needed`."""
        manifest = self._folder / MANIFEST
        stored = section(read_json(manifest), "settings").get("layers") if manifest.is_file() else None
        return stored if isinstance(stored, list) and all(layer in stored for layer in needed) else needed

    def most_bytes(self, layers: Sequence[int]) -> float:
        """Estimates the size of the corpus if every reply reached its length limit."""
        items = self._examples.items
        encoded = [self._encode(*numbered) for numbered in enumerate(items[:_ESTIMATED_FROM])]
        if not any(encoded):
            raise ForedraftError(
                f"The prompts leave no room for replies in {self._encode.max_context} tokens; raise --max-context."
            )
        tokens = sum(example.max_length for example in encoded if example) * len(items) / len(encoded)
        return tokens * (4 + 2 * len(layers) * self._target.config.hidden_size)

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

    def open(self, identity: Identity, layers: Sequence[int]) -> None:
        """Writes the manifest of a new corpus, or checks that the existing one was made with the same settings."""
        made = asdict(self._settings.generation) | {"prompts": self._examples.digest, "layers": list(layers)}
        model = ("architecture", "hidden_size", "num_hidden_layers", "tokenizer", "weights")
        made |= {f"the model's {key}": getattr(identity, key) for key in model}
        if not (self._folder / MANIFEST).exists():
            refuse_taken(self._folder, ["shard-*.safetensors"])
        agree(self._folder / MANIFEST, made, "choose another folder, or go back to the earlier settings")

    def fill(self, processes: Processes, layers: Sequence[int], seconds: float, most_bytes: float) -> None:
        """Generates the missing samples, within the limits on time and size. Each process takes its share."""
        corpus, examples = Corpus(self._folder), self._examples.items
        processes.barrier()
        have = {entry.number for entry in corpus.entries}
        count, size, started = len(have), float(corpus.nbytes), time.monotonic() - corpus.seconds / processes.size

        def fraction() -> float:
            return max((time.monotonic() - started) / seconds, size / most_bytes)

        def encoded() -> Iterator[EncodedExample]:
            for number in range(processes.index, len(examples), processes.size):
                example = replace(examples[number], reply=None) if is_held_out(number) else examples[number]
                if number not in have and (ready := self._encode(number, example)):
                    yield ready

        if fraction() < 1 or not have:
            limits = Limits(max_batch=BATCH, max_context=self._encode.max_context, cache_tokens=None)
            # Accelerate has made this process's own GPU the current one.
            device_config = DeviceConfig(
                device="auto" if processes.device.type == "cuda" else "cpu", threads=processes.threads
            )
            quantize = check_quantize(self._settings.generation.quantize)
            model, _ = plan_target(self._target, device_config, limits, quantize=quantize)
            memory = plan_memory(model, limits)
            pages = memory.pages
            decoder, tokenizer = model.decoder(pages, layers, memory.transient), self._encode.tokenizer
            stops = tokenizer.end_tokens(self._target.config)
            for sample in store(
                generate_replies(decoder, pages, tokenizer, stops, encoded(), lambda: fraction() >= 1), corpus
            ):
                count, size = count + processes.size, size + processes.size * sample.states.nbytes
                detail = f"{min(count, len(examples))} of {len(examples)} prompts, {size / 1e9:.2f} GB"
                processes.display.progress("Generating", max(fraction(), count / len(examples)), detail)
        processes.barrier()
        if processes.is_main and (corpus := Corpus(self._folder)).split()[0]:
            write_json(
                self._folder / MANIFEST, check_format(self._folder / MANIFEST) | {"samples": len(corpus.entries)}
            )
        processes.barrier()
