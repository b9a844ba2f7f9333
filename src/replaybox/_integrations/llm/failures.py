"""Say whose failure a model's error is: the provider's or the account's, which is an outage, or the agent's. Pure."""

import re
from collections.abc import Mapping
from typing import Any

from replaybox._trial.backend.refusals import http_outage

# Ollama and llama.cpp answer 500 when they cannot parse what their own model wrote, and Bedrock 424.
_MALFORMED_OUTPUT = re.compile(
    r"(error parsing|failed to parse) (tool call|XML|input at pos)|XML syntax error|expected element type"
    r"|produced (invalid sequence|output that does not match)|^{'error': 'EOF'}$",
    re.IGNORECASE,
)
# OpenRouter's 403 for moderation is about what the agent sent.
_ABOUT_THE_PROMPT = re.compile(r"flagged|moderation", re.IGNORECASE)
# Anthropic, Gemini and Bedrock answer 400.
_ABOUT_THE_ACCOUNT = re.compile(
    r"credit balance is|API usage limits|API key (expired|not valid)|serviceQuotaExceeded", re.IGNORECASE
)
_TRANSIENT = re.compile(
    r"overloaded|api_error|server_?(error|exception)|rate_?limit|too_many_requests|throttl|unavailable|timeout"
    r"|(^|code|status|error|HTTP)\W*(40[128]|429|5\d\d)\b|authentication_error|invalid_api_key|resource_exhausted"
    r"|insufficient_quota|billing_|credit_balance_exhausted|(spend|usage)_limit_(exceeded|reached)"
    r"|error was encountered while running the model|runner (process )?has (terminated|unexpectedly stopped)"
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
    headers = answer.get("headers", {})
    return bool(http_outage(status, headers.items(), body) or _ABOUT_THE_ACCOUNT.search(f"{headers} {body}"))


def is_transient(error: object) -> bool:
    """The same, for an error that was reported inside a successful response."""
    return bool(_TRANSIENT.search(str(error))) and not _MALFORMED_OUTPUT.search(str(error))
