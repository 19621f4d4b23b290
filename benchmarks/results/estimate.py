"""A rough forecast of how long a suite takes on two cores. Nothing here reaches the page."""

from benchmarks.results.plan import Plan
from foredraft.bench.runner import WARM_UP_TOKENS
from foredraft.bench.settings import Settings

# Guessed tokens a second with the 1.7B model and one request: reading prompts, and decoding plainly.
_OURS = {None: (110, 12), "int8": (300, 23), "int4": (300, 42)}
_PEERS = {"F16": (80, 11), "Q8_0": (110, 19), "Q4_0": (130, 30), "transformers": (150, 8), "vLLM": (150, 9)}
_SPEED_BY_SIZE = {"1.7B": 1, "360M": 4, "135M": 9}
_FASTEST_PYTORCH = 40  # steps a second, however small the model
_GAIN = {"auto": 1.9, "tree": 1.9, "chain": 1.6, "minedraft": 1.6, "smc": 0.5}
_START_SECONDS = {"foredraft": 8, "llama.cpp": 3, "transformers": 15, "vLLM": 60}
_CHARACTERS_PER_TOKEN = 4.2
_TEMPLATE_TOKENS = 32


def estimate_seconds(plan: Plan) -> float:
    suite, faster = plan.suite, _SPEED_BY_SIZE[plan.suite.size]
    total = _START_SECONDS["foredraft"] * len(suite.methods)
    total += sum(_START_SECONDS[launch.rival.engine] for launch in plan.launches)
    for settings in plan.runs.values():
        prompt, decode = (faster * speed for speed in _OURS[suite.quantize])
        total += sum(_run(settings, prompt, decode * _GAIN.get(spec.method, 1)) for spec in settings.methods)
        for rival in (launch.rival for launch in plan.launches):
            prompt, decode = (faster * speed for speed in _PEERS[rival.gguf or rival.engine])
            decode = decode if rival.gguf else min(decode, _FASTEST_PYTORCH)
            total += _run(settings, prompt, decode, batches=rival.batches)
            total += max(_prompt_tokens(settings)) / prompt  # A peer is first asked whether it takes the longest.
    return total


def _run(settings: Settings, prompt: float, decode: float, *, batches: bool = True) -> float:
    [concurrency] = settings.concurrencies
    read = sum(_prompt_tokens(settings)) + concurrency * _TEMPLATE_TOKENS
    made = sum(len(each.turns) for each in settings.prompts) * settings.max_tokens
    made += concurrency * min(settings.max_tokens, WARM_UP_TOKENS)
    return read / prompt + made / (min(decode * concurrency, prompt) if batches else decode)


def _prompt_tokens(settings: Settings) -> list[float]:
    return [_TEMPLATE_TOKENS + sum(map(len, each.turns)) / _CHARACTERS_PER_TOKEN for each in settings.prompts]
