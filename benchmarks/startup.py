"""Times a whole process up to its first token, in turn with a process that only imports PyTorch.

The first round is not counted, since it fills the caches. Further arguments go to `foredraft generate`.

python benchmarks/startup.py --model MODEL [--quantize int8]
"""

import statistics
import subprocess
import sys
import time

ROUNDS = 9
PROMPT = "Why is the sky blue?"


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    process = subprocess.run([sys.executable, *arguments], input="", capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - started


def main() -> None:
    commands = {
        "foredraft generate": ["-m", "foredraft", "generate", "--max-tokens", "1", *sys.argv[1:], PROMPT],
        "import torch": ["-c", "import torch"],
    }
    _, *rounds = ([seconds(command) for command in commands.values()] for _ in range(1 + ROUNDS))
    for name, times in zip(commands, zip(*rounds, strict=True), strict=True):
        print(f"{name:20}{statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    main()
