"""Small tokenizers of the two kinds that models use: byte-level BPE, and SentencePiece with byte fallback."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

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
