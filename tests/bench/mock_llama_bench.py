"""Imitates llama-bench and llama-batched-bench: the flags that the GPU benchmark may use, and their JSON Lines."""

import json
import sys
from argparse import ArgumentParser
from pathlib import Path

PREFILL, DECODE, SECONDS = 4000.0, 50.0, 2.5
"""The figures of its best run."""


def install(folder, *, devices="CUDA0: NVIDIA H100 80GB HBM3 (81079 MiB, 80552 MiB free)", refuses="no file"):
    """Write both programs. They fail to load a model whose name holds `refuses`."""
    folder.mkdir()
    for name in ("llama-bench", "llama-batched-bench"):
        (folder / name).write_text(
            f"#!{sys.executable}\n"
            "from runpy import run_path\n"
            f"run_path({__file__!r})['main']({name!r}, {devices!r}, {refuses!r})\n"
        )
        (folder / name).chmod(0o755)
    return folder


def main(program, devices, refuses):
    if (program, *sys.argv[1:]) == ("llama-bench", "--list-devices"):
        return print(f"Available devices:\n  {devices}")
    if (program, *sys.argv[1:]) == ("llama-batched-bench", "--version"):
        return print("version: 7 (imitation)\nbuilt with GNU 14.3.0 for Linux x86_64", file=sys.stderr)
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("-m", type=Path, required=True)
    parser.add_argument("-fa", choices=["1"], required=True)
    parser.add_argument("-ngl", choices=["99"], required=True)
    parser.add_argument("-dev", choices=["CUDA0", "none"], required=True)
    records = list((bench if program == "llama-bench" else batched_bench)(parser))
    model = parser.parse_args().m
    if refuses in model.name or not model.read_bytes().startswith(b"GGUF"):
        sys.exit(f"main: error: failed to load model '{model}'")
    print(*map(json.dumps, records), "", sep="\n")


def bench(parser):
    for flag in ("-p", "-n", "-r"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("-o", choices=["jsonl"], required=True)
    options = parser.parse_args()
    for prompt, reply, speed in ((options.p, 0, PREFILL), (0, options.n, DECODE)):
        samples = [speed / 2] * (options.r - 1) + [speed]
        sizes = {"n_prompt": prompt, "n_gen": reply, "n_depth": 0}
        yield {"build_commit": "imitation", **sizes, "avg_ts": sum(samples) / options.r, "samples_ts": samples}


def batched_bench(parser):
    for flag in ("-c", "-npp", "-ntg"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("-ctk", "-ctv"):
        parser.add_argument(flag, choices=["f16", "q8_0"])
    parser.add_argument("-npl", required=True)
    parser.add_argument("--output-format", choices=["jsonl"], required=True)
    options = parser.parse_args()
    for requests in map(int, options.npl.split(",")):
        if (tokens := requests * (options.npp + options.ntg)) <= options.c:  # It skips a larger case in silence.
            sizes = {"n_kv_max": options.c, "pp": options.npp, "tg": options.ntg, "pl": requests, "n_kv": tokens}
            yield {**sizes, "speed_pp": PREFILL, "speed_tg": DECODE, "t": SECONDS, "speed": tokens / SECONDS}
