"""Say which hosts a replaying trial may reach: the providers of models, and those that the user lists. Pure."""

from fnmatch import fnmatchcase
from functools import lru_cache

from replaybox._isolation.providers import provider_at


def is_provider(host: str) -> bool:
    return provider_at(host) is not None


@lru_cache(maxsize=1024)
def is_listed(host: str, port: int | None, live_hosts: tuple[str, ...]) -> bool:
    """An entry is a host, `host:port` or a URL; `*` is a wildcard."""
    for entry in live_hosts:
        authority = entry.lower().rpartition("://")[2].partition("/")[0]
        name, colon, wanted = authority.rpartition(":")
        if not colon or "]" in wanted or (":" in name and "]" not in name):
            name, wanted = authority, "*"
        if fnmatchcase(host.lower(), name.strip("[]")) and wanted in ("*", str(port)):
            return True
    return False
