"""Checks requests and replies against GitHub's own description of its API.

The description is from `@octokit/openapi` 24.0.0. It is not in this repository, so its test may skip.
"""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft4Validator

DESCRIPTION = Path(__file__).parents[4] / "shared" / "data" / "github-openapi.json"


@cache
def _description():
    if not DESCRIPTION.is_file():
        pytest.skip(f"GitHub's OpenAPI description is not at {DESCRIPTION}")
    return json.loads(DESCRIPTION.read_text(encoding="utf-8"), object_hook=_with_null)


def _with_null(node):
    """JSON Schema has no `nullable`."""
    return {"anyOf": [{"type": "null"}, node]} if node.pop("nullable", None) is True else node


def violations(request, reply):
    """Return what is wrong with one exchange."""
    if (
        request.path == "/user" or "/commits/" in request.path
    ):  # The description covers only issues and search.
        return []
    path = re.sub(r"^/(repos/[^/]+/[^/]+|repositories/\d+)", "/repos/{owner}/{repo}", request.path)
    operation = _description()["paths"][re.sub(r"/\d+", "/{issue_number}", path)][request.verb.lower()]
    # The cursor is GitHub's own, from a Link header, although the description lacks it.
    allowed = {_resolved(parameter)["name"] for parameter in operation["parameters"]} | {"after"}
    found = [f"unknown parameter {name}" for name in request.query if name not in allowed]
    if request.data is not None:
        schema = _schema(operation["requestBody"])
        found += _errors(request.data, schema)
        found += [f"unknown key {key}" for key in request.data if key not in schema["properties"]]
    if str(reply.status) not in operation["responses"]:
        return [*found, f"undescribed status {reply.status}"]
    return found + _errors(reply.data, _schema(_resolved(operation["responses"][str(reply.status)])))


def _resolved(node):
    if "$ref" not in node:
        return node
    section, name = node["$ref"].split("/")[-2:]
    return _description()["components"][section][name]


def _schema(message):
    return message["content"]["application/json"]["schema"]


def _errors(data, schema):
    validator = Draft4Validator(schema | {"components": _description()["components"]})
    return [f"{error.json_path}: {error.message[:200]}" for error in validator.iter_errors(data)]
