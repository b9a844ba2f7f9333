"""Say which hosts a replaying trial may reach: the providers of models, and those that the user lists. Pure."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache

_PROVIDER_HOST = re.compile(
    r"""
    (\w+\.)?api\.openai\.com | .+\.openai\.azure\.com | .+\.(models|services)\.ai\.azure\.com | models\.github\.ai
    | api\.anthropic\.com | generativelanguage\.googleapis\.com | ([\w-]+-)?aiplatform\.googleapis\.com
    | bedrock-(runtime|mantle)(-fips)?\.[\w-]+\.(amazonaws\.com(\.cn)?|api\.aws)
    | api\.(mistral|x|fireworks|cerebras|moonshot|sambanova|voyageai|together|cohere)\.(ai|com|xyz)
    | api\.(groq|deepseek|deepinfra)\.com | openrouter\.ai | router\.huggingface\.co
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=1024)
def is_provider(host: str) -> bool:
    return _PROVIDER_HOST.fullmatch(host.rstrip(".")) is not None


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
