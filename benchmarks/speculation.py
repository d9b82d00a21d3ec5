"""Tokens a second with and without speculation: rewriting a file, free prose, and a full batch.

python benchmarks/speculation.py [--size 1.7B] [--precision int8] [--draft 135M] [--llama-dir DIR]

The servers of one program run side by side and take each request in turns, so that a machine
whose speed drifts treats them alike. Speeds count from a reply's first token to its last.
"""

import argparse
import difflib
import inspect
import os
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from peer import PRECISIONS, Peer, model_name
from servers import WARMTURN, print_markdown, serving, stream

FILE = "\n\n\n".join(inspect.getsource(f).strip() for f in (textwrap.shorten, textwrap.indent))
REWRITE = (
    f"```python\n{FILE}\n```\n\nRename the function `shorten` to `abbreviate`. "
    "Reply with the whole updated file, both functions and their docstrings included."
)
PROSE = [
    "Tell me a story about a lighthouse keeper who finds a letter.",
    "Why did the Roman Republic fall? Answer in a few paragraphs.",
    "Describe a walk through a night market to someone who has never seen one.",
    "Explain to a child how vaccines work, as an essay.",
]
TOPICS = (
    "bees tides jazz chess glaciers bread comets trains coral paper wolves silk maps rain owls tea"
)
BATCHES = [[f"{verb} {topic}." for topic in TOPICS.split()] for verb in ("Write about", "Discuss")]
SEQUENCES = len(BATCHES[0])


class Reply(NamedTuple):
    text: str
    tokens: int
    first: float
    last: float


def ask(url: str, prompt: str, max_tokens: int) -> Reply:
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }
    pieces, times, tokens = [], [], 0
    for when, event in stream(f"{url}/v1/chat/completions", body):
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        if event["choices"] and (piece := event["choices"][0]["delta"].get("content")):
            pieces.append(piece)
            times.append(when)
    return Reply("".join(pieces), tokens, times[0], times[-1])


def measure(urls: dict[str, str], rounds: list[list[str]], max_tokens: int) -> dict[str, str]:
    """Each round is some prompts that are sent at once. The first server is the baseline."""
    totals = {name: [0, 0.0] for name in urls}
    texts: dict[str, list[str]] = {name: [] for name in urls}
    for turn, prompts in enumerate(rounds):
        for name in list(urls)[:: -1 if turn % 2 else 1]:
            with ThreadPoolExecutor(len(prompts)) as pool:
                pending = [pool.submit(ask, urls[name], each, max_tokens) for each in prompts]
            replies = [each.result() for each in pending]
            totals[name][0] += sum(reply.tokens - 1 for reply in replies)
            totals[name][1] += max(r.last for r in replies) - min(r.first for r in replies)
            texts[name] += [reply.text for reply in replies]
    plain = next(iter(urls))
    speeds = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    if rounds == [[REWRITE]]:
        alike = difflib.SequenceMatcher(None, FILE, texts[plain][0], autojunk=False).ratio()
        edit = "made" if "def abbreviate(" in texts[plain][0] else "NOT made"
        print(f"{plain}: {totals[plain][0] + 1} tokens, {alike:.0%} like the file, edit {edit}.")
    return {
        name: f"{speed:.1f} ({speed / speeds[plain]:.2f}x)"
        + ("" if texts[name] == texts[plain] else ", other text")
        for name, speed in speeds.items()
    }


def compare(commands: dict[str, list[object]], workloads: dict[str, tuple]) -> list[dict[str, str]]:
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serving(*words)).url for name, words in commands.items()}
        for url in urls.values():
            ask(url, "Hello!", 4)
        columns = {title: measure(urls, *workload) for title, workload in workloads.items()}
    return [{"": name, **{title: row[name] for title, row in columns.items()}} for name in urls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ["135M", "360M", "1.7B"]
    parser.add_argument("--size", choices=sizes, default="1.7B")
    parser.add_argument("--precision", choices=PRECISIONS, default="int8")
    parser.add_argument("--draft", choices=sizes, help="also try a draft model of this size")
    parser.add_argument("--llama-dir", type=Path, help="also run llama-server: docs/benchmarks.md")
    parser.add_argument("--llama-types", nargs="+", default=["ngram-simple", "ngram-mod"])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--prose-tokens", type=int, default=128)
    parser.add_argument("--batch-tokens", type=int, default=24)
    titles = ["rewrite", "prose", "batch"]
    parser.add_argument("--only", nargs="+", choices=titles, default=titles)
    parser.add_argument("--llama-only", nargs="+", choices=titles, default=titles)
    given = parser.parse_args()
    workloads = {
        "rewrite": ([[REWRITE]], 400),
        "prose": ([[prompt] for prompt in PROSE], given.prose_tokens),
        "batch": (BATCHES, given.batch_tokens),
    }
    workloads = {title: workloads[title] for title in given.only}

    ours = [*WARMTURN, "serve", model_name(given.size), "--threads", given.threads]
    ours += ["--quantization", PRECISIONS[given.precision].quantization]
    ours += ["--max-num-seqs", SEQUENCES, "--max-model-len", 1024, "--kv-cache-tokens", 4096]
    commands = {f"warmturn {kind}": [*ours, "--speculative", kind] for kind in ("off", "suffix")}
    if given.draft:
        draft = ["--speculative", "draft", "--draft-model", model_name(given.draft)]
        commands[f"warmturn draft ({given.draft})"] = ours + draft
    print_markdown(compare(commands, workloads))
    if given.llama_dir:
        peer = Peer(given.llama_dir)
        theirs = [peer.tool("llama-server"), "-m", peer.gguf(given.size, given.precision)]
        workloads = {title: workloads[title] for title in given.llama_only if title in workloads}
        slots = SEQUENCES if "batch" in workloads else 1
        theirs += ["-t", given.threads, "-np", slots, "-c", 1024 * slots, "--host", "127.0.0.1"]
        kinds = ["none", *given.llama_types]
        rows = compare({f"llama-server {k}": [*theirs, "--spec-type", k] for k in kinds}, workloads)
        print_markdown(rows)


if __name__ == "__main__":
    main()
