"""Say whose failure a model's error is: the provider's or the account's, which is an outage, or the agent's. Pure."""

import re
from collections.abc import Mapping
from typing import Any

from replaybox._trial.backend.refusals import http_outage

# Ollama and llama.cpp answer 500 when they cannot parse what their own model wrote, and Bedrock 424.
_MALFORMED_OUTPUT = re.compile(
    r"(error parsing|failed to parse) (tool call|XML)|XML syntax error|expected element type"
    r"|produced invalid sequence",
    re.IGNORECASE,
)
# OpenRouter's 403 for moderation is about what the agent sent.
_ABOUT_THE_PROMPT = re.compile(r"flagged|moderation", re.IGNORECASE)
# Anthropic and Gemini answer 400, with no code of its own.
_ABOUT_THE_ACCOUNT = re.compile(r"credit balance|usage limits|API key (expired|not valid)", re.IGNORECASE)
_TRANSIENT = re.compile(
    r"overloaded|api_error|server_?(error|exception)|rate_?limit|throttl|unavailable|timeout|\b(429|5\d\d)\b"
    r"|insufficient_quota|billing_error|resource_exhausted"
    r"|(modelStreamError|modelNotReady|badGateway|dependencyFailed|serviceQuotaExceeded|accessDenied)Exception",
    re.IGNORECASE,
)


def is_providers_failure(answer: Mapping[str, Any]) -> bool:
    """Whether a response's status and error say nothing about the agent."""
    status, body = answer["status"], answer.get("json", answer.get("text"))
    if status < 400 or _MALFORMED_OUTPUT.search(str(body)):
        return False
    if status in (402, 424) or (status == 403 and not _ABOUT_THE_PROMPT.search(str(body))):
        return True
    return bool(http_outage(status, answer.get("headers", {}).items(), body) or _ABOUT_THE_ACCOUNT.search(str(body)))


def is_transient(error: object) -> bool:
    """The same, for an error that was reported inside a successful response."""
    return bool(_TRANSIENT.search(str(error))) and not _MALFORMED_OUTPUT.search(str(error))
