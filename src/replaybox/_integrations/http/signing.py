"""Let signed requests match their recordings, and be accepted although the trial's clock is frozen."""

import math
import os
import re
import time
from base64 import urlsafe_b64decode
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from replaybox._integrations.http.messages import Request, as_text, header, without
from replaybox._isolation.callers import Unintercepted, caller
from replaybox._isolation.clock import real_now, real_time
from replaybox._isolation.patches import Patch

AWS_KEY = "aws-access-key"
"""The header that stands for an AWS signature among a request's arguments."""
JWT_IDENTITY = "JWT-"
"""Begins the digest that stands for a JWT among a request's arguments."""
_JWT = re.compile(r"eyJ[\w-]+\.(eyJ[\w-]+)\.[\w-]*", re.ASCII)
_SIGV4 = re.compile(r"AWS4-\S+ Credential=(([^/]+)/[^,]+),")
_TIME_CLAIMS = ("iat", "nbf", "exp")
_MAX_MINTED = 10_000

_minted: OrderedDict[str, Callable[[], str]] = OrderedDict()
"""How to sign again, at the true time, each token that an agent lately minted on a frozen clock."""
_signers: dict[str, Any] = {}
"""botocore's signers, by the credential scope that they write into a request."""


def without_signatures(value: Any) -> Any:
    """A header or form value that says who is asking, without the signature that differs every time."""
    return _JWT.sub(_identity_of_token, value) if isinstance(value, str) and "eyJ" in value else value


def aws_key_id(authorization: str) -> str | None:
    """Who is asking, if this is an AWS signature."""
    signature = _SIGV4.match(authorization)
    return signature[2] if signature else None


def _identity_of_token(token: re.Match[str]) -> str:
    if token[0] in os.environ.values():  # Stored under its variable's name, which a machine without it can match.
        return token[0]
    try:
        claims = msgspec.json.decode(urlsafe_b64decode(token[1] + "=="), type=dict)
    except ValueError, msgspec.DecodeError:
        return token[0]
    identity = {name: claim for name, claim in claims.items() if name not in (*_TIME_CLAIMS, "jti", "nonce")}
    return JWT_IDENTITY + sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()[:20]


def renew(request: Request, *, changed: bool = False) -> Request:
    """The request with signatures that a server will accept now."""
    if _minted:
        body = request.body
        if b"eyJ" in body:
            body = _renew_tokens(body.decode("latin-1")).encode("latin-1")
        headers = [(name, _renew_tokens(value)) for name, value in request.headers]
        if len(body) != len(request.body):
            headers = [*without(headers, "content-length"), ("Content-Length", str(len(body)))]
        request = replace(request, target=_renew_tokens(request.target), headers=headers, body=body)
    if changed and (signature := _SIGV4.match(header(request.headers, "authorization"))) and signature[1] in _signers:
        from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

        unsigned = dict(without(request.headers, "content-length", "transfer-encoding"))
        signed = AWSRequest(request.method, request.url, unsigned, request.body)
        _signers[signature[1]].add_auth(signed)
        request = replace(request, headers=[(name, as_text(value)) for name, value in signed.headers.items()])
    return request


def _renew_tokens(text: str) -> str:
    return _JWT.sub(lambda token: mint() if (mint := _minted.get(token[0])) else token[0], text)


def aws_signer_patches(auth: Any) -> Iterator[Patch]:
    for signer in list(vars(auth).values()):
        if isinstance(signer, type) and issubclass(signer, auth.BaseSigner) and "add_auth" in vars(signer):
            yield Patch(signer, "add_auth", _add_auth)


def aws_credential_patches(credentials: Any) -> Iterator[Patch]:
    """Temporary credentials must be refreshed when they truly expire."""
    yield Patch(credentials.RefreshableCredentials, "_seconds_remaining", at_real_time)


def google_patches(helpers: Any) -> Iterator[Patch]:
    """google-auth dates its assertions, and judges when its tokens expire, by this one function."""
    yield Patch(helpers, "utcnow", at_real_time)


def at_real_time(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if caller.get() is None else real_time():
        return original(*args, **kwargs)


def _add_auth(add_auth: Any, signer: Any, request: Any) -> Any:
    result = at_real_time(add_auth, signer, request)
    if caller.get() is not None and (signature := _SIGV4.match(request.headers.get("Authorization", ""))):
        _signers[signature[1]] = signer
    return result


def jwt_patches(jwt: Any) -> Iterator[Patch]:
    if hasattr(jwt, "PyJWS"):  # Another distribution has the same import name.
        # `jwt.encode` may have been imported by name already, but it looks this method up each time.
        yield Patch(jwt.PyJWS, "encode", _mint)
        # Release 2.10 goes through a method that it bound on import.
        yield Patch(jwt.api_jws, "encode", lambda bound, *args, **kwargs: bound.__self__.encode(*args, **kwargs))


def _mint(encode: Any, jws: Any, /, payload: bytes, *args: Any, **kwargs: Any) -> Any:
    def sign(payload: bytes) -> Any:
        with real_time():  # If this patch is applied twice, the inner one must not shift the times again.
            return encode(jws, payload, *args, **kwargs)

    here, seen = caller.get(), time.time()
    if here is None or abs(real_now().timestamp() - seen) < 1:
        return encode(jws, payload, *args, **kwargs)
    mint_now = partial(_mint_shifted, sign, payload, seen)
    if isinstance(here, Unintercepted):
        return mint_now()
    # The agent keeps the token of its own time, which it can verify and which is the same in every trial.
    token = sign(payload)
    _minted[token] = mint_now
    if len(_minted) > _MAX_MINTED:
        _minted.popitem(last=False)
    return token


def _mint_shifted(sign: Callable[[bytes], str], payload: bytes, seen: float) -> str:
    try:
        claims = msgspec.json.decode(payload, type=dict)
    except msgspec.DecodeError:
        return sign(payload)
    lag = math.floor(real_now().timestamp() - seen)
    shifted = {name: claims[name] + lag for name in _TIME_CLAIMS if isinstance(claims.get(name), int | float)}
    return sign(msgspec.json.encode(claims | shifted) if shifted else payload)
