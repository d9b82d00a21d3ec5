"""Times a compiled torch engine's start: cold, and from each kind of snapshot. Needs CRIU."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from servers import WARMTURN, free_port, print_markdown, serving


def use_cache(folder: Path) -> None:
    """Moves warmturn's compile cache, but not the models."""
    home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", f"{home}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(folder)


def warmturn(*words: object) -> str:
    done = subprocess.run([*WARMTURN, *map(str, words)], stdout=subprocess.PIPE, text=True)
    return sys.exit(done.returncode) if done.returncode else done.stdout


def row(name: str, seconds: float, log: Path) -> dict[str, str]:
    counts = re.search(r"(\d+) graphs compiled, (\d+) from", log.read_text())
    graphs = f"{counts[1]} compiled, {counts[2]} from the cache" if counts else "none logged"
    return {"start": name, "seconds": f"{seconds:.1f}", "graphs": graphs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--snapshots", type=Path, help="keep them here, and use them if they exist")
    parser.add_argument("--no-cold", action="store_true")
    args, flags = parser.parse_known_args()
    engine = [args.model, "--backend", "torch", "--compile-mode", "INDUCTOR", *flags]
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        kept = (args.snapshots or scratch).absolute()
        use_cache(kept / "cache")
        for method in ("process", "state"):
            if not (folder := kept / method).exists():
                warmturn(
                    "snapshot", "create", *engine, "--snapshot-dir", folder, "--method", method
                )
        for method in ("process", "state"):
            use_cache(scratch / f"empty-{method}")
            log, began = scratch / f"{method}.log", time.monotonic()
            options = ["--port", free_port(), "--log-file", log, "--json"]
            restored = json.loads(warmturn("snapshot", "restore", kept / method, *options))
            rows.append(row(f"{method} snapshot", time.monotonic() - began, log))
            os.kill(restored["pid"], signal.SIGTERM)
        if not args.no_cold:
            use_cache(scratch / "empty-cold")
            began = time.monotonic()
            with serving(*WARMTURN, "serve", *engine) as server:
                rows.insert(0, row("cold", time.monotonic() - began, server.log))
    print_markdown(rows)


if __name__ == "__main__":
    main()
