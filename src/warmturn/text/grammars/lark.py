"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from warmturn.errors import InputError
from warmturn.text.parsing.values import quote

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'
_MAX_SIZE = 4_000_000


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


class Lark:
    """A grammar being written. Its methods return expressions to use in further rules."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` holds the markers that are tokens of their own in this vocabulary."""
        self._marker_ids = marker_ids
        names = "|".join(map(re.escape, sorted(marker_ids, key=len, reverse=True)))
        self._markers = re.compile(f"({names or '(?!)'})")
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._names: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._size = 0

    def definition(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._parts]})

    def include(self, part: Mapping[str, Any]) -> str:
        """A whole grammar of its own, as `{"lark_grammar": ...}` or `{"json_schema": ...}`."""
        text = json.dumps(part)
        if text not in self._names:
            self.spend(len(text))  # Each parameter may need a copy of all the definitions.
            self._names[text] = f"part{len(self._parts)}"
            self._parts.append({"name": self._names[text], **part})
        return f"@{self._names[text]}"

    def spend(self, characters: int) -> None:
        """Counts what references make of a schema, which can be far more than was sent."""
        self._size += characters
        if self._size > _MAX_SIZE:
            raise InputError(
                "The tools' schemas are too large to enforce. Shorten them.", param="tools"
            )

    def rule(self, body: str = NOTHING) -> str:
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def redefine(self, name: str, body: str) -> None:
        """Give a rule its body late, so that the body can refer to the rule."""
        self._lines[int(name[1:])] = f"{name}: {body}"

    def literal(self, text: str) -> str:
        """Exactly `text`, with each marker as its own token if it has one."""
        pieces = [
            f"<[{self._marker_ids[piece]}]>" if piece in self._marker_ids else quote(piece)
            for piece in self._markers.split(text)
            if piece
        ]
        return " ".join(pieces) or NOTHING

    def text_without(self, markers: Sequence[str], limits: Sequence[str] = ()) -> str:
        """Text that spells none of `markers` and matches each of the terminals in `limits`."""
        absent = [f"~({ANY_TEXT} {quote(marker)} {ANY_TEXT})" for marker in markers]
        return self._terminal(" & ".join([ANY_TEXT, *absent, *limits]))

    def text_until(self, ending: str, limits: Sequence[str] = ()) -> str:
        """Any text, and then `ending`."""
        marker = ending.strip()
        body = self.text_without([marker], limits)
        if marker in self._marker_ids:
            return f"{body} {self.literal(marker)}"
        return self._terminal(f"{body} {quote(ending)}")  # The lexer does not back up.

    def _terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = name = f"T{len(self._lines)}"
            self._lines.append(f"{name}: {body}")
        return self._terminals[body]
