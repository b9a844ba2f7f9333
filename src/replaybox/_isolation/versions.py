"""The releases that are tested of each library that replaybox patches or adapts. docs/versions.md shows the table."""

import re
import sys
from typing import NamedTuple
lazy from importlib import metadata


class TestedRange(NamedTuple):
    """The releases of one distribution, from the oldest that is tested to the end of the newest tested series."""

    distribution: str
    oldest: str
    below: str

    @property
    def requirement(self) -> str:
        return f"{self.distribution}>={self.oldest},<{self.below}"

    def installed(self) -> str | None:
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def is_missed(self) -> bool:
        """Whether the installed release is known to be outside the range."""
        found = self.installed()
        return found is not None and not _numbers(self.oldest) <= _numbers(found) < _numbers(self.below)

    def advice(self) -> str:
        found = f"{self.distribution} {self.installed() or 'of an unknown release'}"
        return f"This is {found}. Install a tested release with: pip install '{self.requirement}'"


# By the name that is imported.
TESTED = {
    "agents": TestedRange("openai-agents", "0.20", "0.31"),
    "aiohttp": TestedRange("aiohttp", "3.13.3", "3.15"),
    "anthropic": TestedRange("anthropic", "1.15", "3"),
    "botocore": TestedRange("botocore", "1.42.24", "2"),
    "curl_cffi": TestedRange("curl-cffi", "0.18", "0.19"),
    "freezegun": TestedRange("freezegun", "1.5.5", "2"),
    "google.auth": TestedRange("google-auth", "2.47", "3"),
    "grpc": TestedRange("grpcio", "1.86.1", "2"),
    "httpx": TestedRange("httpx", "0.28.1", "0.30"),
    "httpx2": TestedRange("httpx2", "2.0", "3"),
    "jwt": TestedRange("pyjwt", "2.10.1", "3"),
    "langchain_core": TestedRange("langchain-core", "1.4", "2"),
    "langgraph": TestedRange("langgraph", "1.2.4", "2"),
    "mcp": TestedRange("mcp", "2.4", "3"),
    "psycopg": TestedRange("psycopg", "3.3.6", "4"),
    "psycopg2": TestedRange("psycopg2-binary", "2.9.13", "3"),
    "pydantic": TestedRange("pydantic", "2.14", "3"),
    "pydantic_ai": TestedRange("pydantic-ai-slim", "2.0", "3"),
    "requests": TestedRange("requests", "2.32.5", "3"),
    "sqlalchemy": TestedRange("sqlalchemy", "2.0.45", "2.2"),
    "time_machine": TestedRange("time-machine", "3.6", "3.7"),
    "urllib3": TestedRange("urllib3", "2.6.3", "3"),
    "uvloop": TestedRange("uvloop", "0.23", "0.25"),
    "vcr": TestedRange("vcrpy", "10", "11"),
}


def range_of(module: str) -> TestedRange | None:
    """None for the standard library."""
    return next((tested for name, tested in TESTED.items() if f"{module}.".startswith(f"{name}.")), None)


def untested_in_use() -> list[TestedRange]:
    return [tested for name, tested in TESTED.items() if name in sys.modules and tested.is_missed()]


def _numbers(version: str) -> tuple[int, ...]:
    """A preview counts as the release that it leads to, whose internals it has."""
    release = re.split(r"[^\d.]", version)[0]
    return (*map(int, re.findall(r"\d+", release)), 0, 0, 0)[:3]
