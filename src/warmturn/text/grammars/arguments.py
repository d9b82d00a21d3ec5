"""Grammars for a tool's arguments: as JSON, as Qwen's XML, and in Gemma's spelling."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from warmturn.text.formats import GEMMA_QUOTE
from warmturn.text.grammars.lark import ANY_TEXT, NOTHING, Lark, either
from warmturn.text.parsing.values import quote
from warmturn.text.schemas import kinds_allowed, properties_of, resolve
from warmturn.text.types import Tool

Schema = Mapping[str, Any]

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_BRANCH_CHARACTERS = 100  # What even an empty schema adds to a grammar.
_SEARCH_CHARACTERS = 10_000  # As much work as a search of the references for a value's types.
_BARE_KEY = re.compile(r"[\w$@.-]+")


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark = lark
        self._root = _closed({"type": "object", **(tool.get("parameters") or {"properties": {}})})
        # Agents' schemas use keywords that no grammar can enforce. Only `strict` refuses them.
        lenient = not tool.get("strict")
        self._options = {
            "whitespace_flexible": False,
            "item_separator": ", ",
            "key_separator": ": ",
            "lenient": lenient,
            "coerce_one_of": lenient,
        }
        self._references: dict[str, str] = {}

    def json(self) -> str:
        return self._json(self._root)

    def xml(self) -> str:
        """`<parameter=KEY>` blocks, in the schema's order."""
        lark, required = self._lark, _required(resolve(self._root, self._root))
        properties = dict.fromkeys(required, True) | dict(properties_of(self._root))
        order = [
            *properties_of(self._root),
            *(k for k in required if k not in properties_of(self._root)),
        ]
        blocks = []
        for key in order:
            value = either(map(self._xml_value, self._branches(properties[key])))
            block = " ".join([lark.literal(f"<parameter={key}>\n"), value, quote("\n")])
            blocks.append(lark.rule(block) + ("" if key in required else "?"))
        return " ".join(blocks) or NOTHING

    def gemma(self) -> str:
        return self._gemma(self._root)

    def _json(self, schema: object) -> str:
        own = schema if isinstance(schema, Mapping) else {}
        needed = _DEFINITIONS if "$ref" in str(own) else ()
        shared = {key: self._root[key] for key in needed if key in self._root}
        return self._lark.include({"json_schema": {**shared, **own, "x-guidance": self._options}})

    def _branches(self, schema: object, depth: int = 0) -> list[Schema]:
        """A schema's alternatives, each of one type."""
        schema = resolve(schema, self._root)
        for key in ("anyOf", "oneOf"):
            if isinstance(schema.get(key), list) and schema[key] and depth < 2:
                rest = {k: v for k, v in schema.items() if k != key}
                options = ({**rest, **resolve(option, self._root)} for option in schema[key])
                return [found for option in options for found in self._branches(option, depth + 1)]
        kinds = schema.get("type") if _values(schema) is None else None
        kinds = kinds if isinstance(kinds, list) else []
        self._lark.spend((len(kinds) or 1) * (_BRANCH_CHARACTERS + len(str(schema))))
        return [{**schema, "type": kind} for kind in kinds] or [schema]

    def _xml_value(self, schema: Schema) -> str:
        ending = "\n</parameter>"
        if values := _values(schema):
            options = [quote(v) if isinstance(v, str) else self._json({"const": v}) for v in values]
            return f"{either(options)} {self._lark.literal(ending)}"
        if not isinstance(schema.get("type"), str) and schema.keys() & {
            "$ref",
            "anyOf",
            "oneOf",
            "allOf",
        }:
            self._lark.spend(_SEARCH_CHARACTERS + len(str(self._root)))
        if kinds_allowed(schema, self._root) <= {"string"}:
            return self._lark.text_until(ending, _string_limits(schema))
        return f"{self._json(schema)} {self._lark.literal(ending)}"

    def _gemma(self, schema: object) -> str:
        reference = schema.get("$ref") if isinstance(schema, Mapping) else None
        if isinstance(reference, str) and reference in self._references:
            return self._references[reference]
        name = self._lark.rule()
        if isinstance(reference, str):
            self._references[reference] = name
        self._lark.redefine(name, either(map(self._gemma_branch, self._branches(schema))))
        return name

    def _gemma_branch(self, schema: Schema) -> str:
        """What this cannot spell in Gemma's way stays JSON, which the parser also reads."""
        lark, kind, values = self._lark, schema.get("type"), _values(schema)
        keywords = schema.keys() - _NOTES - {"type", *_DEFINITIONS}
        mark = lark.literal(GEMMA_QUOTE)
        if values and all(isinstance(value, str) for value in values):
            return f"{mark} {either(map(quote, values))} {mark}"
        if kind == "string" and keywords <= {"minLength", "maxLength"}:
            return f"{mark} {lark.text_until(GEMMA_QUOTE, _string_limits(schema))}"
        if kind == "array" and keywords <= {"items", "minItems", "maxItems"}:
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            if isinstance(schema.get("items"), Mapping) and _is_range(least, most):
                item = self._gemma(schema["items"])
                more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
                items = item if most == 1 else f'{item} ("," {item}){more}'
                return f'"[" ({items}){"" if least else "?"} "]"'
        if kind == "object" and keywords <= {"properties", "required", "additionalProperties"}:
            keys = properties_of(schema).keys()
            if (
                "properties" in schema
                and keys >= set(_required(schema))
                and all(map(_BARE_KEY.fullmatch, keys))
            ):
                return self._gemma_object(schema)
        return self._json(schema)

    def _gemma_object(self, schema: Schema) -> str:
        """Keys come sorted, as Gemma's template writes them."""
        lark, properties, required = self._lark, properties_of(schema), _required(schema)
        first = later = NOTHING  # The remaining members, without and with a comma in front.
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{quote(key + ':')} {self._gemma(properties[key])} {later}"
            if key in required:
                first, later = lark.rule(member), lark.rule(f'"," {member}')
            else:
                first, later = (
                    lark.rule(f"{member} | {first}"),
                    lark.rule(f'"," {member} | {later}'),
                )
        return f'"{{" {first} "}}"'


def _closed(schema: Schema) -> Schema:
    """Left open, a small model invents parameters."""
    if "properties" not in schema or schema.keys() & _OPEN_ENDED:
        return schema
    if not properties_of(schema).keys() >= set(_required(schema)):
        return schema
    return {**schema, "additionalProperties": False}


def _required(schema: Schema) -> list[str]:
    keys = schema.get("required")
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


def _values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _is_range(least: object, most: object) -> bool:
    if not isinstance(least, int) or least < 0:
        return False
    return most is None or (isinstance(most, int) and most >= max(least, 1))


def _string_limits(schema: Schema) -> list[str]:
    """Terminals for the length and pattern of a string that is written without escapes."""
    limits = []
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if (least or most) and _is_range(least, most):
        limits.append(f"/(?s:.{{{least},{most or ''}}})/")
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and pattern:
        # A schema's pattern may match anywhere in the string, unless it is anchored.
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else ANY_TEXT
        limits.append(f"({before} /{regex_to_lark(pattern, 'dw')}/ {after})")
    return limits
