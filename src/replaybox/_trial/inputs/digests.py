"""Digest the values behind a call, so that another user's differs and another machine's does not.

A value from the environment, or a user's token, may be absent in CI or replaced by a dummy. Its digest is written
`kind:digest`, and only two of one kind can be seen to differ. Any other value must be the same.
"""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from replaybox._redaction import placeholders
from replaybox._redaction.expectations import is_dummy_key, is_no_value
from replaybox._redaction.names import Rule, is_location, rule_for, rule_for_variable, words_of
from replaybox._trial.inputs.environment import OF_THE_RUN, VARIABLE
from replaybox._trial.inputs.fingerprints import Fingerprints
from replaybox._trial.inputs.held import ABSENT
from replaybox._trial.inputs.plain import digest_of, portable
from replaybox._trial.inputs.reach import digest

UNSET = "unset:"
OF_THE_MACHINE = "machine:"
"""A key, a password, a path or an address."""
_TEXT, _TOKEN, _DUMMY = "text:", "token:", "dummy:"
_WEB_ADDRESS = re.compile(r"(?s)(https?://[^/?#]*)(.*?)/?")
_HOST = re.compile(r"localhost|\d+(\.\d+){3}|[\w.-]*[a-z][\w.-]*:\d{2,5}|\d+(\.\d+){3}:\d+")
_CONNECTION_SETTING = re.compile(r"(?i)(.*_|PG)?(HOST(NAME)?|PORT|DIR|PROXY|TIMEOUT\w*)")
_CHANGING_CLAIMS = ("iat", "nbf", "exp", "jti")


def may_be_same(then: str, now: str) -> bool:
    """For two digests that differ. A variable that was not set, and is now, does ask for something else."""
    is_newly_set = then.startswith((UNSET, _DUMMY)) and now.startswith(_TEXT)
    return ":" in then and then.partition(":")[0] != now.partition(":")[0] and not is_newly_set


class Digests:
    """One trial's digests. A name is the whole path to a value, as in `given`."""

    def __init__(self, fingerprints: Fingerprints) -> None:
        self._is_secret = fingerprints.is_secret
        self._known: dict[tuple[str, str, bool], str] = {}
        self._of_texts: dict[tuple[str, str], str] = {}

    def to_note(self, name: str, value: object) -> str:
        """For a value that a tool holds."""
        if type(value) is not str:
            return OF_THE_MACHINE if self._is_secret(name, value) else digest_of(value)
        if (found := self._of_texts.get((name, value))) is None:
            is_loose = _is_from_environment(value) or self._is_secret(name, value)
            found = self._of_texts[name, value] = self._of_kind(name, value, False) if is_loose else digest_of(value)
        return found

    def to_note_variable(self, name: str, value: str | None, is_agents: bool) -> str:
        last = name.removeprefix(VARIABLE)
        is_plain = is_agents and not (rule_for_variable(last) or _is_port(last) or self._is_secret(name, value))
        return digest_of(value) if is_plain else self._of_kind(name, value, is_agents)

    def like(self, then: str, name: str, value: object) -> str:
        """Today's digest, in the form of a recorded one."""
        if ":" not in then:
            return digest_of(value)
        return self._of_kind(name, value, then.startswith(_TOKEN) and name.startswith(VARIABLE))

    def _of_kind(self, name: str, value: object, is_agents: bool) -> str:
        text = "" if value is None or value is ABSENT else str(value)
        if (found := self._known.get((name, text, is_agents))) is None:
            found = self._known[name, text, is_agents] = self._judged(name, text, is_agents)
        return found

    def _judged(self, name: str, text: str, is_agents: bool) -> str:
        last, is_inherited = name.rpartition(".")[2], name.startswith(VARIABLE) and not is_agents
        if _is_port(last) or (is_inherited and (OF_THE_RUN.match(f"{last}=") or _CONNECTION_SETTING.fullmatch(last))):
            return OF_THE_MACHINE
        is_token = words_of(last)[-1:] == ("token",) or rule_for(last) is Rule.PERHAPS or ".cookies." in name
        # A weak password does not look like a secret, and a quick digest would give it away.
        is_secret = (name.startswith(VARIABLE) and rule_for_variable(last)) or self._is_secret(name, text)
        if is_secret or (is_token and is_no_value(text)):
            return _of_token(text, is_agents) if is_token and not is_inherited else OF_THE_MACHINE
        if address := _WEB_ADDRESS.fullmatch(text):
            return f"{digest(portable(address[1]))}:{digest(address[2])}"
        if is_location(text) or os.path.isabs(text) or _HOST.fullmatch(text):  # noqa: PTH117
            return OF_THE_MACHINE
        return (_DUMMY if is_no_value(text) else _TEXT) + digest(text) if text else UNSET


def _is_port(name: str) -> bool:
    return words_of(name)[-1:] == ("port",)


def _of_token(text: str, is_agents: bool) -> str:
    """A token says who is asking, where a key only says which program is."""
    token = text.rpartition(" ")[2]
    if is_no_value(token):
        return OF_THE_MACHINE
    if not is_agents and (variable := _variables_by_value().get(token)):
        return f"variable:{digest(variable)}"
    if placeholders.with_claims(token):
        with suppress(ValueError, AttributeError):
            claims = json.loads(placeholders.claims_of(token))
            token = json.dumps({key: each for key, each in sorted(claims.items()) if key not in _CHANGING_CLAIMS})
    # The placeholder's digest is a slow one, if the token might be guessed.
    return (_DUMMY if is_dummy_key(token) and not is_agents else _TOKEN) + digest(placeholders.for_value(token))


def _is_from_environment(text: str) -> bool:
    values = _variables_by_value()
    is_address = "://" in text and any(text.startswith(each) for each in values if "://" in each)
    return is_address or text in values


def _variables_by_value() -> dict[str, str]:
    # os.environ decodes every entry that it hands out, which is slow.
    return _by_value(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _by_value(variables: tuple[tuple[Any, Any], ...]) -> dict[str, str]:
    """A short value is in one of the system's variables by chance."""
    pairs = sorted(((os.fsdecode(name), os.fsdecode(value).rstrip("/")) for name, value in variables), reverse=True)
    own = ((name, value) for name, value in pairs if not OF_THE_RUN.match(f"{name}="))
    return {value: name for name, value in own if len(value) > (1 if "_" in name else 4)}
