"""Read who is asking from a request, in a form that redaction can work on and that another trial can match."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from replaybox._data.transcript import Call
from replaybox._integrations.http.messages import Request, header, with_header
from replaybox._redaction.secrets import MARK, PLACEHOLDER
from replaybox._trial.running_trial import RunningTrial, TrialLocal

# Load balancers and bot filters set these on any response, so they tell only which request came before.
_INFRASTRUCTURE_COOKIE = re.compile(
    r"(__cf_bm|__cflb|_cfuvid|AWSALB\w*|AWSELB\w*|ARRAffinity\w*|GCLB|BIGipServer[^=]*"
    r"|_abck|ak_bmsc|bm_(sv|sz|mi)|(incap_ses|visid_incap|nlbi)_\w+)="
)
_LOGIN_PATH = re.compile(r"/(log|sign)[-_]?in/?$", re.IGNORECASE)
# Names that hold a credential in a URL, a header or a form, though they seldom do in JSON.
_PLAIN_NAMES = re.compile(r"key|appid|signature|[\w-]+(?<!idempotency)-key|(x-)?session[-_]?id", re.IGNORECASE)
# A servlet's session, a Telegram bot's token and a Discord webhook's.
_IN_PATH = re.compile(r"[;/](?:jsessionid=|JSESSIONID=|bot(?=\d+:)|api/webhooks/\d+/)([\w:.!-]{16,})")
_LOOKS_GENERATED = re.compile(r"(?=[\w=+-]{16,}$).*?(?<![^\W_])(?=[^\W_]*\d)(?=\d*[a-zA-Z])[^\W_]{12}", re.ASCII)
_LONGEST_FILLER = 15
"""Where the user is the key, the password is nothing or a word such as "X" or "api_token"."""
_JUDGED = TrialLocal[set[str]](lambda trial: set())
"""The values that have already been found to be a credential, or not to be one."""


def read_basic(authorization: str) -> dict[str, str] | None:
    """Basic credentials as fields. Under base64, neither a variable's value nor a placeholder could be seen."""
    if not authorization.startswith("Basic "):
        return None
    try:
        user, colon, password = b64decode(authorization[6:], validate=True).decode().partition(":")
    except ValueError:
        return None
    is_key = len(password) <= 1 or (len(password) <= _LONGEST_FILLER and _LOOKS_GENERATED.match(user))
    return {"api_key" if is_key else "user": user, "password": password} if colon else None


def write_basic(fields: Mapping[str, str]) -> str:
    return "Basic " + b64encode(f"{fields.get('user', fields.get('api_key'))}:{fields['password']}".encode()).decode()


def read_cookies(cookies: str) -> str:
    """The cookies that say who is asking, in one order."""
    own = (cookie for cookie in cookies.split("; ") if not _INFRASTRUCTURE_COOKIE.match(cookie))
    return "; ".join(sorted(own, key=lambda cookie: cookie.partition("=")[0]))


def without_earlier_session(request: Request, trial: RunningTrial) -> Request:
    """A client that outlives a trial brings that trial's session to the next login, where a new client has none."""
    if request.method != "POST" or not _LOGIN_PATH.search(request.path):
        return request
    cookies = header(request.headers, "cookie")
    if MARK not in cookies:
        return request
    heard = _answers_so_far(trial)
    own = [cookie for cookie in cookies.split("; ") if all(each in heard for each in PLACEHOLDER.findall(cookie))]
    return replace(request, headers=with_header(request.headers, "Cookie", "; ".join(own)))


def note_unnamed_keys(arguments: Mapping[str, Any], trial: RunningTrial) -> None:
    """Show redaction the credentials that it would take for data by their name, as in `?key=`."""
    for value, is_certain in unnamed_keys(arguments):
        judged = _JUDGED.of(trial)
        # What an answer has spelled out is the key of a record, and must read the same in later answers.
        if is_certain or (value not in judged and value not in _answers_so_far(trial)):
            trial.secrets.conceal({"api_key": value})
        judged.add(value)


def unnamed_keys(arguments: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each value that may be one, and whether that is certain."""
    if in_path := _IN_PATH.search(arguments["url"]):
        yield in_path[1], True
    for part in ("query", "headers", "form"):
        for name, value in arguments.get(part, {}).items():
            is_oauth_code = name == "code" and "grant_type" in arguments[part]
            may_be_key = is_oauth_code or _PLAIN_NAMES.fullmatch(name)
            if may_be_key and isinstance(value, str) and _LOOKS_GENERATED.match(value):
                yield value, False


def _answers_so_far(trial: RunningTrial) -> str:
    answers = [event.answer for event in list(trial.transcript) if isinstance(event, Call) and event.answer]
    return b"".join(bytes(answer.result) for answer in answers).decode()
