"""The pages of the manual, and the examples in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/data/README.md"])
EXAMPLE_URL = "http://127.0.0.1:8000"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    """Each fenced block, on the lines that it has in the page."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in FENCE.finditer(text)
        if block[1] in languages
    ]


def shell_lines(page):
    text = "".join(blocks(page, "", "sh")).replace("\\\n", " ")
    return [line.removeprefix("$ ") for line in text.splitlines() if line]


def spans(page):
    """What stands between backticks in the prose and the tables."""
    return [" ".join(span.split()) for span in FENCE.sub("", page.read_text()).split("`")[1::2]]


def arguments(line):
    """What a line of shell passes to warmturn, or None if it does not call it."""
    found = re.match(r"warmturn (.*?)&?$|source <\(warmturn (.*?)\)", line)
    return found and shlex.split(found[1] or found[2], comments=True)
