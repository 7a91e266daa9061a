"""Checks each call in a log of the lab's GCP, and its reply, against the discovery documents in Google's client."""

import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from googleapiclient.discovery_cache import get_static_doc

Json = dict[str, Any]
TYPES = {"array": list, "boolean": bool, "integer": int, "number": (int, float), "object": dict, "string": str}
# The protocol of resumable uploads is outside the documents.
UPLOAD_PARAMETERS = {"upload_id"}


@cache
def document_of(host: str) -> Json:
    return json.loads(get_static_doc(host.split(".")[0], "v1"))


def methods(resource: Json) -> Iterator[Json]:
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from methods(inner)


def is_call_of(call: Json, method: Json, document: Json) -> bool:
    if "upload_id" in call["query"] or call["path"].startswith("upload/"):
        template = method.get("mediaUpload", {}).get("protocols", {}).get("simple", {}).get("path", "")[1:]
    elif call["method"] == method["httpMethod"]:
        template = document["servicePath"] + method.get("flatPath", method["path"])
    else:
        return False
    return re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), call["path"]) is not None


def faults(value: Any, schema: Json, document: Json, where: str) -> Iterator[str]:
    schema = document["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if schema["type"] == "any":
        return
    if not isinstance(value, TYPES[schema["type"]]):
        yield f"{where} is not of type {schema['type']}"
    elif value not in schema.get("enum", [value]):
        yield f"{where} cannot be {value}"
    elif isinstance(value, list):
        for item in value:
            yield from faults(item, schema["items"], document, f"{where}[]")
    elif isinstance(value, dict):
        for name, item in value.items():
            inner = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
            yield from faults(item, inner, document, f"{where}.{name}") if inner else [f"{where} has no {name}"]


def faults_of_call(call: Json) -> Iterator[str]:
    # OpenTofu downloads by Cloud Storage's XML API, which has no such document.
    if call["host"].startswith("storage.") and call["method"] == "GET" and "/v1/" not in call["path"]:
        return
    document = document_of(call["host"])
    method = next((it for it in methods(document) if is_call_of(call, it, document)), None)
    if method is None:
        yield "there is no such method"
        return
    parameters = document["parameters"] | method.get("parameters", {})
    for name in call["query"].keys() - parameters.keys() - UPLOAD_PARAMETERS:
        yield f"there is no parameter {name}"
    for name, parameter in parameters.items():
        if parameter.get("required") and parameter["location"] == "query" and name not in call["query"]:
            yield f"it lacks the parameter {name}"
    for part, kind in [("body", "request"), ("reply", "response")]:
        if call[part]:
            yield from faults(call[part], method[kind], document, part) if kind in method else [f"it has no {kind}"]


calls = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
found = {f"{call['method']} {call['path']}: {fault}" for call in calls for fault in faults_of_call(call)}
if found or not calls:
    sys.exit("\n".join(sorted(found)) or "there were no calls")
