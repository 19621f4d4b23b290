"""Tiny models that want to write a given text. A grammar can still stop them, which then shows in their reply."""

import numpy as np
from tiny import VOCAB_SIZE, save_tiny_model
from transformers import AutoTokenizer

from foredraft.sampling.sampler import Sampler

ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<code>"]
SPECIAL = ["<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"]
SPECIAL += ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
SPECIAL += [
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|channel>",
    "<channel|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
]
SPECIAL += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|eom|>"]


def save_model_with_markers(folder, template):
    """Its tokenizer has the markers of every family."""
    save_tiny_model(folder, vocab_size=VOCAB_SIZE + len(ADDED + SPECIAL), max_position_embeddings=8192)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(ADDED)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


class Script:
    """Makes every sampler of this process prefer the next of `replies`. The last one is repeated."""

    def __init__(self, monkeypatch, llm):
        self.replies, self.prompts = [""], []
        tokenizer, start, process = llm._runtime.tokenizer, Sampler.__init__, Sampler._process

        def scripted_start(sampler, params, prompt, **rest):
            start(sampler, params, prompt, **rest)
            self.prompts.append(tokenizer.decode(prompt))
            reply = self.replies.pop(0) if self.replies[1:] else self.replies[0]
            sampler.script = [*prompt, *(tokenizer.encode_reply(reply) if isinstance(reply, str) else reply)]

        def scripted_process(sampler, logits, path, truncated=True, **rest):
            wishes, position = np.zeros(len(logits), np.float32), sampler._position + len(path)
            wishes[tokenizer.eos_token_id] = 50
            wishes[sampler.script[position : position + 1]] = 100
            return process(sampler, wishes, path, truncated, **rest)

        monkeypatch.setattr(Sampler, "__init__", scripted_start)
        monkeypatch.setattr(Sampler, "_process", scripted_process)

    def say(self, *replies):
        self.replies, self.prompts = list(replies), []
