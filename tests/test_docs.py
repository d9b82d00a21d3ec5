"""The manual's Python examples run, and its tables miss no option."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from tests.engine.support import write_adapter
from tests.tiny import tiny_model
from warmturn import GenerationConfig
from warmturn.checkpoints import open_checkpoint
from warmturn.engine import machine, startup
from warmturn.engine.options import EngineOptions

ROOT = Path(__file__).parents[1]


def examples(page):
    """Each block, on the lines that it has in the page. One for an API client needs a server."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, block.start(1)) + block[1]
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        if not re.search(r"^(from|import) (openai|anthropic)", block[1], re.MULTILINE)
    ]


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if any("from warmturn import" in example for example in examples(page))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, monkeypatch, tmp_path):
    """Whatever model they name is a tiny one here."""
    model = tiny_model(aligned=True)
    monkeypatch.setattr(startup, "open_checkpoint", lambda *_, **__: open_checkpoint(model))
    monkeypatch.setattr(machine, "available_threads", lambda: 1)
    monkeypatch.chdir(tmp_path)
    Path("adapters").mkdir()
    for seed, path in enumerate(set(re.findall(r"adapters/\w+", page.read_text()))):
        write_adapter(Path(path), model, seed)
    names = {"__name__": "__main__"}
    try:
        for example in examples(page):
            exec(compile(example, page, "exec"), names)
    finally:
        names.clear()  # An engine stops when its LLM is dropped.


@pytest.mark.parametrize(
    ("page", "kind"), [("options.md", EngineOptions), ("python.md", GenerationConfig)]
)
def test_every_field_has_a_row(page, kind):
    first_cells = "".join(re.findall(r"^\|[^|]+", (ROOT / "docs" / page).read_text(), re.MULTILINE))
    assert [field.name for field in fields(kind) if f"`{field.name}`" not in first_cells] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_between_pages_leads_somewhere():
    links = [
        (page, (page.parent / name) if name else page, anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert len(links) > 50
    assert [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []
