"""What the parsers and grammars of tool calls need to know of a JSON schema."""

from collections.abc import Mapping
from typing import Any

_MAX_VISITS = 256  # References may form a cycle.


def kind_of(value: object) -> str:
    """The JSON type of a value. Integers count as numbers."""
    kinds = {bool: "boolean", str: "string", dict: "object", list: "array", type(None): "null"}
    return kinds.get(type(value), "number")


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = resolve(schema, schema).get("properties")
    return properties if isinstance(properties, Mapping) else {}


def resolve(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """`schema` with a reference into `root` followed once. What cannot be read allows anything."""
    if not isinstance(schema, Mapping):
        return {}
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#"):
        return schema
    target: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    if not isinstance(target, Mapping):
        return schema
    return {**target, **{key: value for key, value in schema.items() if key != "$ref"}}


def kinds_allowed(schema: object, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a value may have. The set is empty if the schema does not say."""
    kinds: set[str] = set()
    waiting = [schema]
    for _ in range(_MAX_VISITS):
        if not waiting:
            break
        part = resolve(waiting.pop(), root)
        named = part.get("type")
        values = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(named, str | list):
            names = [named] if isinstance(named, str) else named
            kinds |= {"number" if name == "integer" else str(name) for name in names}
        elif isinstance(values, list):
            kinds |= set(map(kind_of, values))
        elif "$ref" in part:
            waiting.append(part)
        else:
            for key in ("anyOf", "oneOf", "allOf"):
                if isinstance(part.get(key), list):
                    waiting += part[key]
    return kinds
