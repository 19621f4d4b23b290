"""The public face of the engine."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

from foredraft.methods import MethodChoice
from foredraft.params import SamplingParams
from foredraft.results import Piece, Result
from foredraft.runtime.config import ModelName, RuntimeConfig
from foredraft.runtime.core import Conversation, Params, Prompt, Runtime


class LLM:
    """A model that is ready to answer. Calls from several threads share one running batch.

    Args:
        model: A hub name, a folder or a GGUF file.
        method: plain, lookup, chain, tree, minedraft, smc, dflash, d2sd, flexdraft, eagle3 or auto; a settings object;
            or a drafter of your own, as a `Drafter` subclass, an instance, "module:Class" or "file.py:Class".
        draft: A small model or a trained drafter, named as `model` is. None picks a known one for the model.
        draft_tokens: A fixed depth for every draft. None lets the engine choose, step by step.
        acceptance: match, which gives plain decoding's text, or rejection.
        overlap: Keep two batches, and draft one while the other is verified.
        lookup_memory: Let lookup draft from the prompts and replies of earlier requests. Their text then affects speed.
        quantize: "int8" or "int4" to hold the model's weights in that format.
        kv_cache_dtype: "fp16", or "int8" for a KV cache of about half the size, which changes the text a little. By
            default most quantised models have "int8" on a CPU, where it is faster.
        max_batch: The most requests that run at once. The others wait. None is 16 on a CPU and up to 256 on a GPU.
        max_context: The most tokens in a prompt and its reply. None is as many as the model and memory allow.
        cache_tokens: The size of the KV cache, in tokens. None sizes it from free memory.
        threads: How many threads compute. None is one for each core that the process may use.
        device: auto, cpu, cuda, cuda:N, reference, or another of PyTorch's devices for the reference back end.
        draft_device: The same for the drafter. None is the target's.
        draft_threads: How many of `threads` are the drafter's alone. None splits them only while two batches overlap.
        cuda_graphs: On a GPU, capture each size of forward pass as a CUDA graph and replay it.
        row_invariant: False lets a GPU use cuBLAS for large passes of bf16 weights, so a seed's text may vary.
    """

    def __init__(
        self,
        model: ModelName,
        *,
        method: MethodChoice = "auto",
        draft: ModelName | None = None,
        draft_tokens: int | None = None,
        acceptance: str = "match",
        overlap: bool = False,
        lookup_memory: bool = False,
        quantize: str | None = None,
        kv_cache_dtype: str | None = None,
        max_batch: int | None = None,
        max_context: int | None = None,
        cache_tokens: int | None = None,
        threads: int | None = None,
        device: str = "auto",
        draft_device: str | None = None,
        draft_threads: int | None = None,
        cuda_graphs: bool = True,
        row_invariant: bool = True,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        self._runtime = Runtime(RuntimeConfig(**arguments))

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Result]:
        """Continue raw text or token ids. Results come prompt by prompt, and then by `index`."""
        return self._runtime.generate(prompts, params)

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> list[Result]:
        """Answer conversations, each a list of {"role": ..., "content": ...}. Results come as from `generate`.

        Text that spells a special token stays text. With `parse_special=True` it becomes that token.
        """
        return self._runtime.chat(
            conversations,
            params,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            parse_special=parse_special,
        )

    def stream(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams | None = None,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        parse_special: bool = False,
    ) -> Generator[Piece, None, None]:
        """Yield the reply to one prompt or conversation as it is made. Closing the generator cancels the request."""
        return self._runtime.stream(
            prompt,
            params,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            parse_special=parse_special,
        )

    def reset_prefix_cache(self) -> None:
        """Forget the text of earlier requests: the cached prefixes, and what lookup remembers."""
        self._runtime.reset_prefix_cache()

    def close(self) -> None:
        """Free the models and the cache."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
