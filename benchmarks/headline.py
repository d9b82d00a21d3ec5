"""One scaled coding-agent trace against warmturn and llama-server, flat out.

python benchmarks/headline.py LLAMA_DIR [--precision int8] [--tune] [--runs FOLDER]

Both get the same threads, weight precision, prompts and memory for 16-bit KV, and neither
speculates. Without its prefix cache, warmturn shows what its kernels do alone.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from peer import PRECISIONS, Peer, add_peer_arguments, model_name
from servers import (
    AGENT_CACHE_TOKENS,
    AGENT_CONTEXT,
    AGENT_TRACE,
    WARMTURN,
    print_markdown,
    replay,
    serving,
)

from warmturn.engine.machine import available_threads
from warmturn.results.table import percent, seconds

# Layers x KV heads x head size, twice (K and V), at 2 bytes.
KV_BYTES_PER_TOKEN = {"135M": 30 * 3 * 64 * 4, "360M": 32 * 5 * 64 * 4, "1.7B": 24 * 32 * 64 * 4}
SERVERS = ("warmturn", "llama-server", "no-cache")

# Slots, and flash attention. The first is the fastest that --tune has found.
TUNINGS = [(2, "on"), (2, "off"), (1, "on"), (1, "off"), (4, "on"), (4, "off")]


def llama_flags(size: str, slots: int, flash: str) -> list[object]:
    """Slots of the trace's context each, and the rest of the memory as the prompt cache.

    A session leaves its slot for the prompt cache when another needs it, and comes back whole.
    Copying idle slots there too would hold them twice. One unified buffer would make every token
    attend over all sessions' cells. --cache-reuse shifts KV, which changes the answers.
    """
    spare_tokens = AGENT_CACHE_TOKENS - slots * AGENT_CONTEXT
    return [
        *("--parallel", slots, "--ctx-size", slots * AGENT_CONTEXT, "--no-kv-unified"),
        *("--cache-ram", spare_tokens * KV_BYTES_PER_TOKEN[size] >> 20, "--no-cache-idle-slots"),
        *("--flash-attn", flash, "--spec-type", "none"),
    ]


def commands(size: str, precision: str, args: argparse.Namespace) -> Iterator[tuple[str, list]]:
    ours = [*WARMTURN, "serve", model_name(size), "--threads", args.threads, "--speculative", "off"]
    ours += ["--quantization", PRECISIONS[precision].quantization]
    ours += ["--kv-cache-tokens", AGENT_CACHE_TOKENS, "--max-model-len", AGENT_CONTEXT]
    if "warmturn" in args.only:
        yield "warmturn", ours
    if "llama-server" in args.only:
        peer = Peer(args.llama_dir)
        theirs = [peer.tool("llama-server"), "--model", peer.gguf(size, precision)]
        theirs += ["--host", "127.0.0.1", "--threads", args.threads]
        for slots, flash in TUNINGS if args.tune else TUNINGS[:1]:
            detail = f" -np {slots} -fa {flash}" if args.tune else ""
            yield f"llama-server{detail}", [*theirs, *llama_flags(size, slots, flash)]
    if "no-cache" in args.only:
        yield "warmturn, prefix cache off", [*ours, "--no-enable-prefix-caching"]


def measure(name: str, command: list, output: Path) -> dict[str, str]:
    flags = ["--no-pace", "--salt", "headline"]
    with serving(*command) as server:
        # One short request first, so that no server is timed while it touches its weights.
        replay("example", server.url, output, "--request-limit", 1)
        summary = replay(AGENT_TRACE, server.url, output, *flags)
    return {
        "Server": name,
        "Whole trace": seconds(summary["duration_s"]),
        "Cache hit rate": percent(summary["cache_hit_rate"]),
        "Ideal": percent(summary["trace"]["ideal_cache_hit_rate"]),
        "TTFT p50": seconds(summary["ttft_s"]["p50"]),
        "TTFT p90": seconds(summary["ttft_s"]["p90"]),
        "TPOT p50": seconds(summary["tpot_s"]["p50"]),
        "Turn p50": seconds(summary["latency_s"]["p50"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_arguments(parser)
    parser.set_defaults(precision=["bf16"])
    parser.add_argument("--threads", type=int, default=available_threads())
    parser.add_argument("--only", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--tune", action="store_true", help="try each llama-server setting")
    parser.add_argument("--runs", type=Path, help="keep the runs here, for `warmturn report`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for size in args.size:
            for precision in args.precision:
                folder = (args.runs or Path(scratch)) / f"{size}-{precision}"
                folder.mkdir(parents=True, exist_ok=True)
                rows = [
                    measure(name, command, folder / f"{name}.jsonl")
                    for name, command in commands(size, precision, args)
                ]
                print(f"\nSmolLM2-{size}, {precision}, {args.threads} threads\n")
                print_markdown(rows)


if __name__ == "__main__":
    main()
