"""Answer each prompt twice, plainly and then with speculative decoding, and compare the speeds and the texts."""

import argparse
import sys

from rich.console import Console

from foredraft import LLM, ForedraftError, Result, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPTS = {
    "Typical case (prose)": "Why is the sky blue?",
    "Best case (well-known code, which is easy to draft)": (
        "Write a Python function that merges two sorted lists into one sorted list. Include a docstring."
    ),
}

console = Console(markup=False, highlight=False)


def answer(llm: LLM, prompt: str, *, speculate: bool) -> Result:
    """Stream a reply, with the accepted draft tokens in green."""
    params = SamplingParams(max_tokens=160, temperature=0, speculate=speculate)
    for piece in llm.stream([{"role": "user", "content": prompt}], params):
        visible = "".join(character for character in piece.text if character.isprintable() or character in "\n\t")
        console.out(visible, style="green" if piece.from_draft else None, end="")
    console.out("\n")
    assert piece.result is not None  # The last piece carries the result.
    return piece.result


def speed(result: Result) -> float:
    """Return the decoding speed in tokens a second. The first token comes from prefill, and is left out."""
    return (len(result.token_ids) - 1) / result.stats.decode_seconds


def compare(model: str, prompts: dict[str, str]) -> bool:
    """Answer each titled prompt both ways and report the speeds. Returns True if each pair of texts is identical."""
    console.out(f"Loading {model}")
    results = {}
    with LLM(model, method="auto") as llm:
        for title, prompt in prompts.items():
            console.out(f"\n{title}: {prompt}\n", style="bold")
            console.rule("Plain")
            plain = answer(llm, prompt, speculate=False)
            llm.reset_prefix_cache()  # The second run gets no help from the first.
            console.rule("Speculative, with accepted draft tokens in green")
            results[title] = plain, answer(llm, prompt, speculate=True)

    console.rule()
    for title, (plain, fast) in results.items():
        if plain.stats.steps and fast.stats.steps:
            console.out(title, style="bold")
            console.out(f"plain        {speed(plain):6.1f} tokens/s")
            console.out(f"speculative  {speed(fast):6.1f} tokens/s, {fast.stats.tokens_per_step:.2f} tokens a step")
            console.out(f"ratio        {speed(fast) / speed(plain):6.2f}x\n", style="bold")
    identical = all(fast.token_ids == plain.token_ids for plain, fast in results.values())
    console.out("The texts are identical." if identical else "The texts DIFFER.", style="bold")
    return identical


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--prompt", help="a prompt of your own, in place of the two built in")
    arguments = parser.parse_args()
    chosen = PROMPTS if arguments.prompt is None else {"Your prompt": arguments.prompt}
    try:
        sys.exit(0 if compare(arguments.model, chosen) else 1)
    except ForedraftError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
