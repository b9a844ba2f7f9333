"""Give the live model a real credential where the agent holds only the placeholder of a recorded one.

Cassettes keep no token, and a token would not last. So an OAuth grant whose token is presented to the model is the
model's own sign-in, and is made again, in replay too. Nothing else is: not a grant whose token only goes to tools, not
one that the `http` option declares to be a tool, and not one that uses up a refresh token.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from replaybox._errors import SandboxError
from replaybox._integrations.http import answers, signing
from replaybox._integrations.http.arguments import amend, describe_request
from replaybox._integrations.http.endpoints import endpoints_of, is_grant
from replaybox._integrations.http.messages import Request, Response, header
from replaybox._isolation.network import unintercepted
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Waiter
from replaybox._redaction.secrets import MARK, PLACEHOLDER, Secrets
from replaybox._trial.running_trial import RunningTrial

_MOST_GRANTS = 100
_USUAL_LIFETIME = 3600
_USABLE_SHARE = 0.9


class _Grant(NamedTuple):
    """A request for a token, and how to send it again through its own client."""

    request: Request
    send: Callable[[Request], Any]


class _Token(NamedTuple):
    """A real token, and the moment until which it is used."""

    value: str
    good_until: float


_grants: OrderedDict[str, _Grant] = OrderedDict()
"""By the placeholder that each was answered with. A client keeps its token from one sandbox to the next."""
_tokens: WeakKeyDictionary[Secrets, dict[str, _Token]] = WeakKeyDictionary()
"""The real tokens that each run has been given, by placeholder."""


def note_replayed(
    request: Request, arguments: Mapping[str, Any], answer: Any, send: Callable[[Request], Any], trial: RunningTrial
) -> None:
    if not (is_grant(arguments) and (token := _token_in(answer)) and MARK in token.value):
        return
    spent = (arguments.get("form") or arguments["json"]).get("refresh_token")
    is_rotated = spent and answer["json"].get("refresh_token") not in (None, spent, _hidden(spent, trial.secrets))
    if not is_rotated and not endpoints_of(trial.settings).declares(request.method, request.url.partition("?")[0]):
        _grants[token.value] = _Grant(request, send)
        if len(_grants) > _MOST_GRANTS:
            _grants.popitem(last=False)


def note_live(arguments: Mapping[str, Any], answer: Mapping[str, Any], secrets: Secrets) -> None:
    if is_grant(arguments) and (token := _token_in(answer)):
        _tokens.setdefault(secrets, {})[_hidden(token.value, secrets)] = token


def _hidden(token: str, secrets: Secrets) -> str:
    return str(secrets.conceal({"access_token": token})["access_token"])


def with_known_tokens(request: Request) -> Request:
    """For a grader that shares the agent's client, and so holds the placeholder that a trial was given."""
    known = (each for tokens in list(_tokens.values()) for each in list(tokens.items()))
    return _revealed(request, {name: token.value for name, token in sorted(known, key=lambda each: each[1].good_until)})


async def with_real_credentials(request: Request, trial: RunningTrial, wait: Waiter) -> Request:
    """The request with the secret for each placeholder in its headers and query. Its body is what the agent saw."""
    texts = [text for text in (request.query, *(value for _, value in request.headers)) if MARK in text]
    if not texts:
        return request
    if signing.aws_key_id(authorization := header(request.headers, "authorization")) and MARK in authorization:
        trial.fail(_no_credential(request))  # Its signature was computed from a placeholder.
    real = {each: await _secret_for(each, request, trial, wait) for each in PLACEHOLDER.findall(" ".join(texts))}
    return _revealed(request, real)


def _revealed(request: Request, real: Mapping[str, str]) -> Request:
    def revealed(text: str) -> str:
        return PLACEHOLDER.sub(lambda found: real.get(found[0], found[0]), text)

    headers = [(name, revealed(value)) for name, value in request.headers]
    return replace(request, target=revealed(request.target), headers=headers)


async def _secret_for(placeholder: str, request: Request, trial: RunningTrial, wait: Waiter) -> str:
    tokens = _tokens.setdefault(trial.secrets, {})
    if (token := tokens.get(placeholder)) and now() < token.good_until:
        return token.value
    try:
        if (grant := _grants.get(placeholder)) is None:
            return str(trial.secrets.reveal(placeholder))
        arguments = describe_request(grant.request)
        outgoing = amend(grant.request, arguments, trial.secrets.reveal(arguments))
    except SandboxError:
        trial.fail(_no_credential(request))
    try:
        with unintercepted():
            response: Response = await wait.settle(grant.send(outgoing))
    except Exception as error:
        trial.stop("outage", f"the model's sign-in failed ({outgoing.label}: {type(error).__name__})")
    if (token := _token_in(answers.describe_response(response))) is None:
        trial.stop("outage", f"the model's sign-in failed ({outgoing.label} answered {response.status})")
    _hidden(token.value, trial.secrets)  # An error may quote it.
    tokens[placeholder] = token
    return token.value


def _token_in(answer: Any) -> _Token | None:
    body = answer.get("json") if isinstance(answer, Mapping) else None
    if not (isinstance(body, dict) and isinstance(value := body.get("access_token"), str)):
        return None
    lifetime = str(body.get("expires_in"))
    return _Token(value, now() + _USABLE_SHARE * (int(lifetime) if lifetime.isdecimal() else _USUAL_LIFETIME))


def _no_credential(request: Request) -> SandboxError:
    return SandboxError(
        f"{request.label} needs a credential that came from a recorded call, and cassettes keep only its placeholder. "
        "Give the tool that returns it always_run=True, or add the host that issues it to live_hosts."
    )
