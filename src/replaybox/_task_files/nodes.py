"""Parse YAML and JSON into one kind of tree that remembers lines, and how each value was typed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from replaybox._errors import Problem

MAX_DEPTH = 50
MAX_ALIASED_VALUES = 5_000_000

# These are narrower than YAML's rules, which would turn `no`, `007`, `12:30` and `2024-01-01` into something else.
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,99})\.[0-9]+([eE][-+]?[0-9]{1,2})?")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s\[\]{},:"]+')
_MERGE = "<<"
_YAML_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")
_NUMBER_SIGN = re.compile(r"[ \t]+#[A-Za-z]{0,3}[0-9]+")


@dataclass(slots=True)
class Node:
    """A value in a task file, with its line. `size` and `depth` limit what aliases may expand to."""

    value: Any
    """A scalar, a list of nodes, or a dict from text to nodes."""
    line: int
    text: str | None = None
    """A scalar as it was typed."""
    size: int = 1
    depth: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def as_typed(self) -> Any:
        """A scalar as the text that was typed, or else the structure."""
        return self.plain() if self.text is None else self.text


def _unquoted(text: str, line: int) -> Node:
    value: Any = _WORDS.get(text.lower(), text)
    if _INTEGER.fullmatch(text):
        value = int(text)
    elif _DECIMAL.fullmatch(text):
        value = float(text)
    return Node(value, line, text, 1 + len(text) // 100)


class _Builder:
    """Builds trees without recursion, so that no nesting can overflow a stack."""

    def __init__(self) -> None:
        self.documents: list[Node] = []
        self._open: list[tuple[Node, list[Node]]] = []

    def start(self, node: Node) -> None:
        self._check_depth(node)
        self._open.append((node, []))

    def end(self) -> Node:
        node, children = self._open.pop()
        node.value = _mapping(children) if isinstance(node.value, dict) else children
        node.size += sum(child.size for child in children)
        node.depth = 1 + max((child.depth for child in children), default=0)
        self.add(node)
        return node

    def add(self, node: Node) -> None:
        self._check_depth(node)
        (self._open[-1][1] if self._open else self.documents).append(node)

    def _check_depth(self, node: Node) -> None:
        if len(self._open) + node.depth > MAX_DEPTH:
            raise Problem(node.line, f"values are nested more than {MAX_DEPTH} deep.")


def _mapping(children: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, node in zip(children[::2], children[1::2], strict=True):
        if key.text is None:
            raise Problem(key.line, "a key must be text. Put quotes around text that starts with { or [.")
        if key.text == _MERGE:
            for source in reversed(node.value if isinstance(node.value, list) else [node]):
                if not isinstance(source.value, dict):
                    raise Problem(key.line, "<< takes a mapping, or a list of mappings.")
                merged |= source.value
        elif key.text in own:
            raise Problem(key.line, f"the key {key.text!r} is already given on line {own[key.text].line}. Remove one.")
        else:
            # A value that starts below its key is reported at the key.
            own[key.text] = Node(node.value, key.line, node.text, node.size, node.depth)
    return merged | own


def parse_yaml(text: str, first_line: int = 1) -> list[Node]:
    """One node for each document."""
    builder = _Builder()
    anchors: dict[str, Node] = {}
    open_anchors: list[str | None] = []
    aliased = 0
    for line, event in _yaml_events(text, first_line):
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise Problem(line, f"*{event.anchor} names no complete anchor above it. Is it text that needs quotes?")
            aliased += anchors[event.anchor].size
            if aliased > MAX_ALIASED_VALUES:
                raise Problem(line, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values.")
            builder.add(anchors[event.anchor])
        elif getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise Problem(line, f"the YAML tag {event.tag!r} is not supported. Is it text that needs quotes?")
        elif isinstance(event, yaml.ScalarEvent):
            node = _unquoted(event.value, line)
            if event.style or event.tag:
                node.value = event.value
            builder.add(node)
            if event.anchor:
                anchors[event.anchor] = node
        elif isinstance(event, yaml.CollectionStartEvent):
            builder.start(Node({} if isinstance(event, yaml.MappingStartEvent) else [], line))
            open_anchors.append(event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            node = builder.end()
            if anchor := open_anchors.pop():
                anchors[anchor] = node
    return builder.documents


def _yaml_events(text: str, first_line: int) -> Iterator[tuple[int, Any]]:
    lines = _YAML_LINE_BREAK.split(text)
    try:
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            # YAML would cut "Refund order #12" down to "Refund order", and say nothing.
            end = event.end_mark if isinstance(event, yaml.ScalarEvent) and event.value and not event.style else None
            if end and (cut := _NUMBER_SIGN.match(lines[end.line], end.column)):
                advice = "Put quotes around the text, or a space after the #."
                raise Problem(first_line + end.line, f"{cut[0].strip()!r} would start a comment. {advice}")
            yield first_line + (event.start_mark.line if event.start_mark else 0), event
    except yaml.MarkedYAMLError as error:
        line = first_line + (error.problem_mark.line if error.problem_mark else 0)
        begun = f" {error.context}, from line {first_line + error.context_mark.line}" if error.context_mark else ""
        advice = "Indent with spaces, and put quotes around text that holds ': '."
        raise Problem(line, f"this is not valid YAML ({error.problem}{begun}). {advice}") from None
    except yaml.reader.ReaderError as error:
        line = first_line + text.encode().count(b"\n", 0, error.position)
        raise Problem(line, "there is a control character here, which YAML does not allow.") from None
    except UnicodeError:
        raise Problem(first_line, "a YAML tag or escape in this file is not valid Unicode.") from None


def parse_json(text: str, first_line: int = 1) -> Node:
    """The standard parser judges the syntax. It keeps no lines, so the tree is then built from the tokens."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        where = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise Problem(first_line + error.lineno - 1, f"this is not valid JSON ({where}).") from None
    except RecursionError:
        raise Problem(first_line, f"values are nested more than {MAX_DEPTH} deep.") from None
    builder = _Builder()
    line = first_line
    for token in _JSON_TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token in ("{", "["):
            builder.start(Node({} if token == "{" else [], line))
        elif token in ("}", "]"):
            builder.end()
        elif token.startswith('"'):
            string = json.loads(token)
            builder.add(Node(string, line, string))
        elif len(token) > 400:
            raise Problem(line, "this number is too long. Put quotes around it.")
        else:
            builder.add(Node(json.loads(token), line, token))
    return builder.documents[0]
