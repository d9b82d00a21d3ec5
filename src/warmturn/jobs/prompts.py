"""Turns a row's columns into a request: by a template, or by their names."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from warmturn.api.names import SETTINGS
from warmturn.errors import InputError

Request = dict[str, Any]
"""As `LLM.infer` takes it. A raw prompt, text or token ids, is its "query"."""

_NAMED = ("messages", "conversations", "query", "prompt", "instruction")  # The first one wins.
_LIKELY = ("question", "input", "text", "content")  # Taken only if there is just one.
_STRUCTURED = ("history", "tools", "chat_template_kwargs")
_PLAIN = ("system", "tool_choice", "tools_prompt", "adapter")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_MAX_PYTHON_CHARS = 2**20  # Its parser takes hundreds of bytes a character.

_COLUMN = r"""\{(?P<column>[^{}"'\n]*[^{}"'\s][^{}"'\n]*)\}"""
_WITH_ESCAPES = re.compile(r"\{\{|\}\}|" + _COLUMN)


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """A column's name without case, width, spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


class Prompts:
    def __init__(
        self,
        template: str | None,
        *,
        raw: bool = False,
        notify: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._notify_once = cache(notify)
        self._template = template
        self._raw = raw
        # A template with bare braces of its own, such as a JSON example, has no escapes.
        has_bare_braces = re.search("[{}]", _WITH_ESCAPES.sub("", template or ""))
        self._pattern = re.compile(_COLUMN) if has_bare_braces else _WITH_ESCAPES
        found = (match["column"] for match in self._pattern.finditer(template or ""))
        self._columns = list(dict.fromkeys(column for column in found if column))
        if template is not None and not self._columns:
            raise InputError(
                "The prompt template names no column, so every row would get the same prompt. "
                "Put a column's name in braces, as in 'Summarise: {text}'."
            )

    @property
    def lone_column(self) -> str:
        """The name for the text of a row that is nothing else."""
        return self._columns[0] if len(self._columns) == 1 else "prompt"

    def is_header(self, names: Iterable[str]) -> bool:
        """Whether these columns include one that a prompt is made from."""
        wanted = self._columns or (*_NAMED, *_LIKELY)
        return not set(map(fold, names)).isdisjoint(map(fold, wanted))

    def missing(self, names: Collection[str], column: str | None = None) -> InputError:
        have = ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"
        if self._columns:
            return InputError(
                f"There is no column {column or self._columns[0]!r} for the prompt template. "
                f"The columns are: {have}."
            )
        return InputError(
            f"It is not clear which column is the prompt. The columns are: {have}. "
            "Call one of them prompt, query or messages, or give --prompt-template '{column}'."
        )

    def request(self, fields: Mapping[str, Any]) -> Request:
        if self._template is not None:
            return {"query": self._fill(self._template, fields)}
        if isinstance(body := fields.get("body"), dict) and not self.is_header(fields):
            fields = body  # A request of OpenAI's batch files.
        row = {fold(name): value for name, value in fields.items() if not _is_blank(value)}
        request = self._prompt(row, fields)
        for key in (*_STRUCTURED, *_PLAIN):
            if (value := row.get(fold(key))) is not None:
                request[key] = _structure(key, value) if key in _STRUCTURED else value
        if self._raw and (extra := request.keys() - {"query", "adapter"}):
            raise InputError(f"{min(extra)} needs the chat template. Leave out --raw.")
        self._warn(row, request)
        return request

    def _warn(self, row: Mapping[str, Any], request: Request) -> None:
        """Of what a row may be expected to do, and does not."""
        for name in SETTINGS:
            if fold(name) in row:
                self._notify_once(f"A row's {name} is only copied to the output. Use a flag.")
        match request.get("messages"):
            case [*_, {"role": "assistant"}]:
                self._notify_once(
                    "Rows that end with an assistant's message are continued, not answered again. "
                    "For a new answer, remove that message."
                )

    def _prompt(self, row: Mapping[str, Any], fields: Mapping[str, Any]) -> Request:
        present = set(map(fold, fields))
        names = [name for name in _NAMED if name in row][:1]
        names = names or [name for name in _NAMED if name in present][:1]
        names = names or [name for name in _LIKELY if name in present]
        if len(names) != 1:
            raise self.missing(fields)
        [name] = names
        if (value := row.get(name)) is None:
            raise InputError(f"The column {name!r} is empty. Give some text.")
        if name in ("messages", "conversations"):
            return {"messages": _messages(_structure(name, value))}
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            return {"messages": _messages(value)}
        if not isinstance(value, str) and not (self._raw and isinstance(value, list)):
            hint = " Token ids need --raw." if isinstance(value, list) else ""
            raise InputError(f"The column {name!r} must be text, but is {value!r:.80}.{hint}")
        if name == "instruction" and "input" in row:
            value = f"{value}\n\n{_as_text(row['input'])}"
        return {"query": value}

    def _fill(self, template: str, fields: Mapping[str, Any]) -> str:
        values = {column: self._look_up(column, fields) for column in self._columns}
        if all(map(_is_blank, values.values())):
            raise InputError(f"The column {self._columns[0]!r} is empty. Give some text.")
        return self._pattern.sub(
            lambda match: _as_text(values[match["column"]]) if match["column"] else match[0][0],
            template,
        )

    def _look_up(self, column: str, fields: Mapping[str, Any]) -> Any:
        if column in fields:
            return fields[column]
        alike = [value for name, value in fields.items() if fold(name) == fold(column)]
        if len(alike) == 1:
            return alike[0]
        outer, dot, inner = column.partition(".")
        if dot and isinstance(nested := fields.get(outer), dict):
            return self._look_up(inner, nested)
        raise self.missing(fields, column)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _structure(name: str, value: Any) -> Any:
    """A table's cell holds a list or an object as JSON text, or as pandas writes it: in Python."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    if value.startswith(("[", "{")) and len(value) <= _MAX_PYTHON_CHARS:
        with (
            suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return json.loads(json.dumps(ast.literal_eval(value)))
    raise InputError(
        f"The column {name!r} must hold JSON, but is {value!r:.80}. "
        "If it is ordinary text, use --prompt-template."
    )


def _messages(messages: Any) -> Any:
    return list(map(_message, messages)) if isinstance(messages, list) else messages


def _message(message: Any) -> Any:
    """Takes ShareGPT's spelling too, and a role in any case."""
    if not isinstance(message, dict):
        return message
    if "from" in message and "role" not in message:
        message = {"role": message["from"], "content": message.get("value")}
    if isinstance(role := message.get("role"), str):
        return message | {"role": _SHAREGPT_ROLES.get(fold(role), fold(role))}
    return message
