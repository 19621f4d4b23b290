"""Small tokenizers of the two kinds that models use: byte-level BPE, and SentencePiece with byte fallback."""

import json
import random

import tokenizers
from tiny import save_tiny_model
from tokenizers import decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from foredraft.text.definition import PRE_TOKENIZERS, use_byte_level, use_sentencepiece
from foredraft.text.tokenizer import Tokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"


def byte_level(folder, *, words=(), added=(), template=TEMPLATE):
    """Token i is byte i. Then come `words` (bytes), <s>, </s> and `added`."""
    alphabet = bytes_to_unicode()
    entries = [bytes([byte]) for byte in range(256)] + list(words)
    vocabulary = {"".join(alphabet[byte] for byte in entry): index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return _save(folder, backend, added, template)


def sentencepiece(folder):
    """Token i is byte i. Then come "▁", "a", "b", "▁a", <s> and </s>."""
    entries = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return _save(folder, backend, (), TEMPLATE)


def _save(folder, backend, added, template):
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(list(added))
    start = ("<s>", backend.token_to_id("<s>"))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[start])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return Tokenizer(folder, folder.name)


FRAGMENTS = [
    *[" the", " sky", " is", " blue", " scattering", " unbelievable", "Hello", ".", ",", ":", " é", " naïve"],
    *["7", "42", "2026", " 1234567", "3.14"],
    *["\n", "\n\n", "\n    ", "\n        return", ":\n    x", "\t", "  "],
    *["😀", " 👍🏽", "🇩🇪", "长城", "是中国的", "。"],
]


def trained(folder, style, size=420):
    """A tokenizer learnt from FRAGMENTS. `style` is a key of PRE_TOKENIZERS, or "sentencepiece"."""
    generator, backend = random.Random(0), tokenizers.Tokenizer(models.BPE())
    corpus = ["".join(generator.choices(FRAGMENTS[:-2], k=20)) for _ in range(200)]
    if style == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        corpus = [line.encode("ascii", "ignore").decode().replace("\n", " ") for line in corpus]
        backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=size - 320, show_progress=False))
        learnt = json.loads(backend.to_str())["model"]
        names = [*(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
        merges = list(map(tuple, learnt["merges"]))
        backend = tokenizers.Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, merges, byte_fallback=True))
        use_sentencepiece(backend, "first")
    else:
        use_byte_level(backend, PRE_TOKENIZERS[style])
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            corpus, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
        )
    return _save(folder, backend, (), TEMPLATE)


def save_model_with_tokenizer(folder, style, **config):
    """A tiny random model whose tokenizer is `trained`."""
    size = trained(folder, style).size
    save_tiny_model(folder, vocab_size=size, eos_token_id=size - 1, **config)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)
    trained(folder, style)
    return folder
