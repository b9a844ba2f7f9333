"""What counts as a secret, what counts as data, and how each secret is named."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from urllib.parse import quote

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from replaybox import SandboxError
from replaybox._redaction.secrets import PLACEHOLDER, Secrets
from replaybox._values import decode, encode

SECRET = "pl4nted-v4lue"
# Put together here so that scanners do not take this file for a leak.
SHAPED = [
    prefix + "A1b2C3d4" * 5
    for prefix in ("sk-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "xoxb-", "AIza", "hf_", "glpat-", "gsk_")
] + [
    *(prefix + "A1b2C3d4" * 5 for prefix in ("shpat_", "dop_v1_", "lin_api_", "xai-", "GOCSPX-", "hvs.")),
    "AKIA" + "A1B2C3D4" * 2,
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIEow+/\nAbCd==\n-----END RSA PRIVATE KEY-----",
]


def stored(value, secrets=None):
    """The JSON that would reach the disk. Checks on the way what must hold for every value."""
    secrets = secrets or Secrets()
    data = encode(value)
    raw = msgspec.json.encode(data)
    is_suspect = secrets.might_hold(raw)
    hidden = secrets.conceal(data)
    assert msgspec.json.encode(data) == raw
    assert is_suspect or hidden is data
    assert secrets.conceal(hidden) is hidden
    assert secrets.reveal(hidden) == data
    decode(hidden)
    return json.dumps(hidden)


@pytest.mark.parametrize(
    "value",
    [
        *({name: SECRET} for name in ("password", "apiKey", "X-Api-Key", "client_secret", "token", "github_token")),
        {"before": f"use {SECRET}.", "password": SECRET, SECRET: "as a key"},
        {"Authorization": f"Token {SECRET}"},
        {"Cookie": f"lang=en; sid={SECRET}"},
        {"headers": [("X-Api-Key", SECRET)]},
        {"headers": [{"name": "Authorization", "value": SECRET}]},
        {"api_keys": {"production": SECRET}},
        {"auth": ("ann", SECRET)},
        {"password": SECRET.encode()},
        {1: "one", "password": SECRET},
        pydantic.SecretStr(SECRET),
        PermissionError(f"refused: api_key={SECRET}"),
        f"https://shop.test/a?page=2&access_token={SECRET}&b=1",
        f"postgres://ann:{SECRET}@db.test/shop",
        f"sent Bearer {SECRET} twice",
        f"Host: a\r\nAuthorization: Bearer {SECRET}\r\n",
        f"DEBUG=1\nDB_PASSWORD={SECRET}\n",
        f"Login(user='ann', password='{SECRET}')",
        json.dumps({"user": {"password": SECRET}}),
        json.dumps({"body": json.dumps({"password": SECRET})}),
        json.dumps({"api_keys": [SECRET]}),
        f"<login><user>ann</user><password>{SECRET}</password></login>",
        f"mysql --user ann --password {SECRET} shop",
        ["mysql", "--password", SECRET, "shop"],
        {"pwd": SECRET},
        *({"selector": each, "text": SECRET} for each in ("#password", "input[type=password]", "#login-pwd-input")),
        {"element": "Password textbox", "ref": "e4", "text": SECRET},
        {"fields": [{"label": "Password", "value": SECRET}]},
        {"Name": "/prod/db", "Type": "SecureString", "Value": SECRET},
        {"ParameterKey": "DbPassword", "ParameterValue": SECRET},
        {"db": {"sensitive": True, "value": SECRET}},
        {"kind": "Secret", "data": {"dsn": SECRET}},
        {"columns": ["user", "password"], "rows": [("ann", SECRET)]},
        {"fields": [{"name": "api_key"}, {"name": "id"}], "data": [[SECRET, 1]]},
        [["id", "user", "password"], [1, "ann", SECRET]],
        (["user", "password"], [("ann", SECRET)]),
        json.dumps({"columns": ["user", "password"], "rows": [["ann", SECRET]]}),
        f"id,password,user\n1,{SECRET},ann\n",
        f"| user | password |\n|---|---|\n| ann | {SECRET} |",
        f"INSERT INTO users (name, made, password) VALUES ('bob', now(), 'x'), ('a, b', 1, '{SECRET}')",
        f"CREATE USER ann IDENTIFIED BY '{SECRET}'",
        f"ALTER ROLE ann WITH PASSWORD '{SECRET}'",
        f"curl -s --user 'ann:{SECRET}' shop.test",
        ["curl", "-u", f"ann:{SECRET}", "shop.test"],
        ["docker", "login", "-u", "ann", "-p", SECRET],
        f"mysql -u ann -p{SECRET} shop",
        f"sshpass -p {SECRET} ssh shop.test",
        f"redis-cli -h db -a {SECRET} ping",
        f"machine shop.test login ann password {SECRET}",
        f"env:\n  - name: DB_PASSWORD\n    value: {SECRET}\n",
        f'<input type="password" class="wide" value="{SECRET}">',
        f'page.fill("#password", "{SECRET}")',
        f"Your new password is {SECRET}.",
        f"Set your password: https://shop.test/reset?token={SECRET}",
        f"AccountName=shop;AccountKey={SECRET};EndpointSuffix=core",
    ],
    ids=repr,
)
def test_a_credential_is_found_by_its_name(value):
    assert SECRET not in stored(value)


@pytest.mark.parametrize(
    "form", ["SECRET_KEY_BASE={}", "export STRIPE_KEY='{}'", "api_key_staging: {}", "https://maps.test/a?q=1&key={}"]
)
def test_a_name_that_only_hints_at_a_secret_hides_a_generated_value(form):
    assert "A1b2" not in stored(form.format("A1b2C3d4" * 3))
    assert "REDACTED" not in stored(form.format("winter-2024"))


@pytest.mark.parametrize("token", SHAPED)
def test_a_credential_is_found_by_its_shape(token):
    assert PLACEHOLDER.sub("*", stored(f"use\n{token} now")) == r'"use\n* now"'


@pytest.mark.parametrize(
    "value",
    [
        {"next_page_token": "CiAKGjBp12", "NextToken": "abc123def", "page_token": "abc123def", "max_tokens": 4096},
        {"tokens": {"input": 12}, "token": "USDC", "token_type": "Bearer", "token_count": "123456789"},
        {
            "idempotency_key": "4f9a-11ee-8c99",
            "ClientToken": "4f9a-11ee",
            "key": "photos/2024.png",
            "sort_key": "a1b2c3",
        },
        {"email": "ann@example.com", "author": "Ann-1234", "session_id": "s-12345678", "boarding_pass": "BP-123456"},
        {"password": None, "has_password": "yes", "secret": False, "api_key": "", "authorization": "approved"},
        {"errors": {"password": ["This field is required."]}, "required": ["password", "email"]},
        {"properties": {"password": {"type": "string", "title": "Password", "description": "Yours"}}},
        {"reset_password": 3, "cookie": "chocolate chip", "credentials": {"user": "ann-1234"}},
        "Invalid password: try again. Bearer authentication is required. Basic plan.",
        "token = self.token\npassword = request.form['password']\nlogin(password=password)",
        "https://shop.test:8080/a?page_token=abc123def&to=ann@example.com task-A1b2C3d4A1b2C3d4A1b2C3d4",
        "false /work/keys/a.json test postgres created_at",
        [
            "sk-" + "2024-winter-boots-blue-42",
            "sk-" + "BOOTS-XL-2024-BLUE-EU42",
            "xai-research-notes-for-the-2024-season",
        ],
        "Reset your password: https://shop.test/reset-1\nPassword: www.shop.test/help-2\npassword: help-1@shop.test",
        "Your password is incorrect. The password is 8-64 characters. The password is case-sensitive.",
        {"pwd": "/home/ann", "password_changed_at": "2024-01-01T10:00:00Z", "api_key_id": "A1b2C3d4A1b2C3d4"},
        "PASSWORD_MIN_LENGTH=12\nPASSWORD_POLICY=strict\nPROJECT_KEY=SHOP-123\nTOKEN_TTL=3600\n",
        [
            {"selector": "#forgot-password", "text": "Forgot it?"},
            {"selector": "label[for=password]", "text": "Password"},
        ],
        [{"type": "token", "text": "tomorrow-at-9"}, {"name": "Reset password", "text": "Click the link below"}],
        [["users", "id", "text"], ["users", "password", "text"], ["users", "email", "text"]],
        [["users", "password", "text"], ["users", "email", "text"], ["users", "created_at", "date"]],
        {"columns": ["token", "price"], "rows": [["USDC", 1], ["ETH", 3000]]},
        "def login(user, password, remember):\n    send(user, password, remember)\n",
        "docker run -u 1000:1000 -p 3306:3306 mysql -p3306:3306; mkdir -p a/b; curl -u ann:$PASSWORD shop.test",
        "connect(\n    api_key,\n    base_url,\n)\n\tpassword\n\tremember_me\n",
        "mysql -u ann -p shop; git log -p main; ls -a docs",
    ],
    ids=repr,
)
def test_data_is_left_alone(value, monkeypatch):
    for name, setting in {
        "TOKENIZERS_PARALLELISM": "false",
        "GOOGLE_APPLICATION_CREDENTIALS": "/work/keys/a.json",
        "PWD": "/work/keys",
        "API_KEY": "test",
        "DB_PASSWORD": "postgres",
        "SORT_KEY": "created_at",
    }.items():
        monkeypatch.setenv(name, setting)
    assert json.loads(stored(value)) == value


def test_a_variable_is_found_in_every_spelling_even_if_set_later(monkeypatch):
    secrets = Secrets()
    secret = 'pl4nted "é/+ value'
    assert "pl4nted" in stored(secret, secrets)
    monkeypatch.setenv("SHOP_PASSWORD", secret)

    assert stored(secret, secrets) == '"REDACTED-ENV-SHOP_PASSWORD-END"'
    assert "pl4nted" not in stored([quote(secret), json.dumps([secret]), repr(secret), f"\ud800{secret}"], secrets)
    assert b"pl4nted" not in base64.b64decode(json.loads(stored(b"\xff" + secret.encode(), secrets))["$base64"])


def test_a_variable_that_changes_gives_two_placeholders_and_both_values_stay_hidden(monkeypatch):
    secrets = Secrets()
    seen = []
    for value in ("first-v4lue", "second-v4lue", "third-v4lue"):
        monkeypatch.setenv("SHOP_KEY", value)
        seen.append(stored(value, secrets))
    assert len(set(seen)) == 3
    assert "v4lue" not in stored("first-v4lue second-v4lue", secrets)


def test_the_user_can_name_fields_values_variables_and_patterns(monkeypatch):
    monkeypatch.setenv("SHOP_LOGIN", "open sesame")
    redact = ["ssn", "homeAddress", "hunter2", "SHOP_LOGIN", re.compile(r"card (?P<secret>\d{4})")]
    value = {"SSN": 123456789, "home_address": {"city": "Oslo"}, "note": "ssn hunter2, open sesame, card 4242"}

    assert json.loads(PLACEHOLDER.sub("*", stored(value, Secrets(redact)))) == {
        "SSN": {"$int": "*"},
        "home_address": {"city": "*"},
        "note": "ssn *, *, card *",
    }
    with pytest.raises(SandboxError, match="`redact` takes"):
        Secrets([None])


def test_a_secret_that_is_not_text_is_hidden_whole():
    key = uuid.UUID(int=12345)
    assert "3039" not in stored({"api_key": key, "note": f"sent {key}"})


def test_a_secret_given_by_name_is_hidden_under_that_name():
    secrets = Secrets()
    secrets.add("SERVER_TOKEN", SECRET)
    secrets.add("SERVER_MODE", "test")
    assert stored(f"test {SECRET}", secrets) == '"test REDACTED-ENV-SERVER_TOKEN-END"'


def test_a_placeholder_is_the_same_in_another_process_and_is_no_plain_hash():
    code = (
        "from replaybox._redaction.secrets import Secrets; print(Secrets().conceal({'password': 'right'})['password'])"
    )
    elsewhere = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()
    slow = hashlib.scrypt(b"right", salt=b"replaybox secret", n=2**12, r=8, p=1, dklen=10).hex()
    assert elsewhere == Secrets().conceal({"password": "right"})["password"] == f"REDACTED-{slow}"


def test_thousands_of_secrets_are_all_remembered():
    secrets = Secrets()
    tokens = [hashlib.sha256(bytes(number)).hexdigest() for number in range(2000)]
    secrets.conceal([{"token": token} for token in tokens])
    assert PLACEHOLDER.sub("", secrets.conceal("".join(tokens))) == ""


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "sk-",
        "eyJ",
        "password=",
        'token:"',
        "://a:",
        "Bearer ",
        "\\",
        "<token>",
        "cookie:",
        *("curl ", "name=password value", "a,password\n", "insert into t (password) values (", "mysql ", "?key="),
    ],
)
def test_repetitive_text_takes_linear_time(piece):
    start = time.process_time()
    Secrets().conceal("key: " + piece * (200_000 // len(piece)))
    assert time.process_time() - start < 3


pieces = st.sampled_from(
    [*"\"'\\=:&; \n{}[],@", "password", "token", "Bearer ", "cookie", "://", "a", "1", "é", SECRET, *SHAPED[::4]]
)
texts = st.lists(pieces, max_size=8).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.recursive(texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)))
def test_concealing_is_reversible_stable_and_never_missed_by_the_quick_check(value):
    assert SECRET not in stored(value, Secrets([SECRET]))


def test_many_weak_secrets_each_get_one_slow_digest_on_other_threads(monkeypatch):
    scrypt, digests = hashlib.scrypt, []

    def watched(content, **options):
        digests.append((content.decode(), threading.current_thread()))
        return scrypt(content, **options)

    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    monkeypatch.setattr(hashlib, "scrypt", watched)
    passwords = [f"one of many {number}" for number in range(12)]
    hidden = Secrets().conceal({"columns": ["name", "password"], "rows": [["Ann", each] for each in passwords]})

    slow = [scrypt(each.encode(), salt=b"replaybox secret", n=2**12, r=8, p=1, dklen=10) for each in passwords]
    assert [cell for _, cell in hidden["rows"]] == [f"REDACTED-{each.hex()}" for each in slow]
    assert sorted(secret for secret, _ in digests) == sorted(passwords)
    assert dict(digests)[passwords[-1]] is not threading.current_thread()
