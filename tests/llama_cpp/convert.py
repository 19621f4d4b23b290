"""Runs llama.cpp's converter, which must be on the path, on a tiny model. It takes the converter's own arguments.

The converter knows a tokenizer by its checksum, or expects that of the family. So only that part is replaced.
"""

import convert_hf_to_gguf
from conversion import TextModel

construct = TextModel.__init__


def with_byte_tokenizer(model, *arguments, **settings):
    construct(model, *arguments, **settings)
    model.get_vocab_base_pre = lambda _: "gpt-2"
    model.set_vocab = model._set_vocab_gpt2


TextModel.__init__ = with_byte_tokenizer
convert_hf_to_gguf.main()
