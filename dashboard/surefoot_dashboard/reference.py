"""The OpenAPI document, arranged for reading.

FastAPI's own page runs a script from a CDN, which would fail offline and act with the cookie of
whoever is signed in.
"""

import json
from collections import defaultdict
from typing import Any, NamedTuple

Json = dict[str, Any]


class Member(NamedTuple):
    name: str
    type: str
    model: str | None  # the named schema that the type refers to
    note: str


class Operation(NamedTuple):
    method: str
    path: str
    summary: str
    description: str
    takes: list[Member]
    returns: list[Member]


def describe(document: Json) -> Json:
    groups = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            groups[operation.get("tags", ["Other"])[0]].append(_operation(method, path, operation))
    models = {
        name: (schema.get("description", ""), _members(schema) or [_member("", schema)])
        for name, schema in sorted(document["components"]["schemas"].items())
    }
    return {"info": document["info"], "groups": groups, "models": models}


def _operation(method: str, path: str, operation: Json) -> Operation:
    takes = [
        _member(found["name"], found["schema"], found["in"], found.get("required", False))
        for found in operation.get("parameters", [])
    ]
    for media_type, body in operation.get("requestBody", {}).get("content", {}).items():
        schema = body["schema"]
        takes += _members(schema, media_type) or [_member("body", schema, media_type)]
    returns = [
        _member(status, body.get("schema", {}), media_type)
        for status, response in operation["responses"].items()
        if status != "default"
        for media_type, body in response.get("content", {"": {}}).items()
    ]
    summary, description = operation["summary"].capitalize(), operation.get("description", "")
    return Operation(method.upper(), path, summary, description, takes, returns)


def _members(schema: Json, place: str = "") -> list[Member]:
    required = schema.get("required", ()) if place else ()
    properties = schema.get("properties", {})
    return [_member(name, part, place, name in required) for name, part in properties.items()]


def _member(name: str, schema: Json, place: str = "", required: bool = False) -> Member:
    default = schema.get("default")
    notes = [
        f"{place}, required" if required else place,
        schema.get("description", "").rstrip("."),
        "" if default in (None, [], {}) else f"Default: {json.dumps(default)}",
    ]
    return Member(name, *_type(schema), ". ".join(filter(None, notes)))


def _type(schema: Json) -> tuple[str, str | None]:
    if "$ref" in schema:
        model = schema["$ref"].rpartition("/")[2]
        return model, model
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        names, models = zip(*map(_type, choices), strict=True)
        return " | ".join(names), next(filter(None, models), None)
    if values := schema.get("enum"):
        return " | ".join(map(json.dumps, values)), None
    for key, container in (("items", "list"), ("additionalProperties", "map")):
        if isinstance(schema.get(key), dict) and schema[key]:
            name, inner = _type(schema[key])
            return f"{container} of {name}", inner
    kind = schema.get("type", "")
    return kind if isinstance(kind, str) else " | ".join(kind), None
