"""Describe YAML and JSON task files as a JSON Schema, for editors. The graders' part follows their signatures."""

import inspect
from typing import Any

from replaybox._scores.result import KINDS
from replaybox._task_files.named_graders import COMBINERS, READY, keys_of

_TEXT = ["string", "number", "boolean"]
_GRADERS = {"$ref": "#/$defs/graders"}
_IMPORT_PATH = r"^[^\s.:]+[.:]\S+$"
_FIELDS: dict[str, dict[str, Any]] = {
    "id": {"description": "Names the task and its cassette. Kept as typed.", "type": _TEXT},
    "prompt": {"description": "What the agent is asked: text, or a structure of your own."},
    "graders": {"description": "What a trial must satisfy to pass.", **_GRADERS},
    "draft": {"description": "Nobody has checked its graders yet, so it never gates.", "type": "boolean"},
    "kind": {"description": "How the gate treats the task.", "enum": list(KINDS), "default": "regression"},
    "tags": {"description": "For --tag.", "type": ["array", *_TEXT], "items": {"type": _TEXT}},
    "world": {"description": "Tasks that start in one state share the cassette of this name.", "type": _TEXT},
    "trials": {"description": "How many trials this task gets.", "type": "integer", "minimum": 1},
    "clock": {"description": "The frozen time, such as 2024-05-01T09:00Z.", "type": "string"},
    "state": {"description": "Copied into trial.state for each trial.", "type": "object"},
    "files": {
        "description": "Copied into trial.dir: a folder beside this file, or file names with their contents.",
        "type": ["string", "object"],
        "additionalProperties": {"type": _TEXT},
    },
    "metadata": {"description": "Anything of your own, as task.metadata.", "type": "object"},
}


def task_file_schema() -> dict[str, Any]:
    tasks = {"type": "array", "items": {"$ref": "#/$defs/task"}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "replaybox task file",
        "anyOf": [
            tasks | {"items": {"$ref": "#/$defs/task", "required": ["id", "prompt"]}},
            {
                "type": "object",
                "properties": {"$schema": {"type": "string"}, "defaults": {"$ref": "#/$defs/task"}, "tasks": tasks},
                "patternProperties": {"^x-": {"description": "Ignored. A place for YAML anchors."}},
                "required": ["tasks"],
                "additionalProperties": False,
            },
            {"$ref": "#/$defs/task", "required": ["id", "prompt"]},
        ],
        "$defs": {
            "task": {"type": "object", "properties": _FIELDS, "additionalProperties": False},
            "graders": {
                "anyOf": [
                    {"type": "array", "items": _GRADERS},
                    {"description": "Your own grader, as module:function.", "type": "string", "pattern": "[.:]"},
                    {"enum": ["only_changed", "only_writes", "expected_writes"]},
                    {
                        "type": "object",
                        "properties": {name: _ready_grader(name) for name in READY},
                        "patternProperties": {_IMPORT_PATH: {"description": "Arguments for your own grader factory."}},
                        "additionalProperties": False,
                        "minProperties": 1,
                    },
                ]
            },
        },
    }


def _ready_grader(name: str) -> dict[str, Any]:
    schema: dict[str, Any] = {"description": (inspect.getdoc(READY[name]) or "").partition("\n")[0]}
    if name in COMBINERS:
        return schema | _GRADERS
    keys: dict[str, Any] = {
        key: {"type": "boolean"} if isinstance(parameter.default, bool) else {}
        for key, parameter in keys_of(name).items()
    }
    if name.endswith("_writes"):
        keys |= {"tool": {}, "args": {}}
    # The mapping given to `subset` may be the expected state itself.
    return schema | {"properties": keys, "additionalProperties": name == "subset"}
