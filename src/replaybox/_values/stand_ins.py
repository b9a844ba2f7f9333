"""Give a hidden integer, decimal or UUID a made-up value of its own type.

The value spells out the digest of its placeholder, so any process can turn it back when the agent passes it on.
"""

import re
from uuid import UUID

MARK = "REDACTED-"
_NUMBER = "73273800"
_UUID = "5ec2e7ed-0000-"
_STAND_IN = re.compile(
    rf"{_NUMBER}(?P<number>[01]\d{{24}})|5ec2e7ed-?0000-?(?P<uuid>[0-9a-f]{{4}}-?[0-9a-f]{{4}}-?[0-9a-f]{{12}})"
)


def number_for(text: str) -> str:
    """The text of a stored number, or that of its stand-in if it is a placeholder."""
    return f"{_NUMBER}{int(text.removeprefix(MARK), 16):025}" if str(text).startswith(MARK) else text


def uuid_for(text: str) -> UUID:
    return UUID(text.replace(MARK, _UUID))


def might_be_in(text: str) -> bool:
    return _NUMBER in text or _UUID[:8] in text


def to_placeholders(text: str) -> str:
    """The text with the placeholder for each stand-in."""

    def placeholder(match: re.Match[str]) -> str:
        return MARK + (f"{int(match['number']):020x}" if match["number"] else match["uuid"].replace("-", ""))

    return _STAND_IN.sub(placeholder, text) if might_be_in(text) else text
