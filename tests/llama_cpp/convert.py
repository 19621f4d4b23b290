"""Runs llama.cpp's converter, which must be on the path, on tiny models.

Each line of the input is a JSON list of the converter's own arguments, and is answered by a line with its exit status.
The converter takes far longer to import than to run, so this imports it once and forks for each line.

The converter knows a tokenizer by its checksum, or expects that of the family. So only that part is replaced.
"""

import json
import multiprocessing
import os
import sys

import convert_hf_to_gguf
from conversion import TextModel
from transformers import AutoConfig, AutoTokenizer  # noqa: F401 (transformers would import these in each fork)

construct = TextModel.__init__


def with_byte_tokenizer(model, *arguments, **settings):
    construct(model, *arguments, **settings)
    model.get_vocab_base_pre = lambda _: "gpt-2"
    model.set_vocab = model._set_vocab_gpt2


def convert(arguments):
    os.dup2(2, 1)
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()


TextModel.__init__ = with_byte_tokenizer
for line in sys.stdin:
    process = multiprocessing.get_context("fork").Process(target=convert, args=[json.loads(line)])
    process.start()
    process.join()
    print(process.exitcode, flush=True)
