"""Which requests are the same call, what the `http` option changes, and what reaches the disk."""

import gzip
import io
import json
import time
import uuid
from base64 import b64decode
from datetime import UTC, datetime, timedelta

import jwt
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from support.aws import KEY, aws, has_true_signature
from support.http_backend import BINARY, CLIENTS, SESSION, Backend, record_then_replay
from support.http_backend import backend as backend

from replaybox import CassetteMiss, Sandbox, SandboxError, tool
from replaybox._integrations.http.endpoints import Endpoints
from replaybox._integrations.http.resending import rebuild
from replaybox._values import json_layout

pytestmark = pytest.mark.usefixtures("project")

LONG_AGO = "2020-01-01T00:00:00Z"


def post(backend, page="/echo", **options):
    return requests.post(backend.url + page, **options).json()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"params": {"a": 1, "b": 2}}, {"params": {"b": 2, "a": 1}}),
        ({"json": {"a": 1, "b": {"c": 2, "d": 3}}}, {"data": '{"b":{"d":3,"c":2},"a":1.0}'}),
        ({"data": {"a": 1, "b": 2}}, {"data": {"b": 2, "a": 1}}),
        ({"files": {"f": ("a.bin", BINARY)}, "data": {"a": 1}}, {"files": {"f": ("a.bin", BINARY)}, "data": {"a": 1}}),
        ({"headers": {"User-Agent": "1", "X-Request-Id": "1", "traceparent": "1"}}, {"headers": {"User-Agent": "2"}}),
        ({"headers": {"Idempotency-Key": "first-1"}}, {"headers": {"Idempotency-Key": "other-2"}}),
        ({"cookies": {"a": "1", "b": "2"}}, {"cookies": {"b": "2", "a": "1"}}),
        tuple({"data": gzip.compress(b"[1]", mtime=n), "headers": {"Content-Encoding": "gzip"}} for n in (1, 2)),
    ],
)
def test_requests_that_differ_only_in_how_they_are_written_match(first, second, backend, cassette):
    with Sandbox(cassette, mode="record"):
        recorded = post(backend, **first)
    with Sandbox(cassette, mode="replay"):
        assert post(backend, **second) == recorded
    assert len(backend.seen) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"params": {"a": [1, 2]}}, {"params": {"a": [2, 1]}}),
        ({"json": {"amount": 42}}, {"json": {"amount": 420}}),
        ({"json": {"amount": 1}}, {"json": {"amount": True}}),
        ({"data": BINARY}, {"data": BINARY[::-1]}),
        ({"files": {"f": ("a.txt", b"one")}}, {"files": {"f": ("a.txt", b"two")}}),
        ({"headers": {"Range": "bytes=0-9"}}, {"headers": {"Range": "bytes=10-19"}}),
        ({"headers": {"Accept": "text/csv"}}, {"headers": {"Accept": "application/json"}}),
        ({"headers": {"X-Tenant": "a"}}, {"headers": {"X-Tenant": "b"}}),
        ({"auth": ("alice", "pw-1234567890")}, {"auth": ("bob", "pw-0987654321")}),
        ({"cookies": {"session": "alice-1234567890"}}, {"cookies": {"session": "bob-0987654321"}}),
    ],
)
def test_requests_that_could_be_answered_differently_do_not(first, second, backend, cassette):
    with Sandbox(cassette, mode="record"):
        post(backend, **first)
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        post(backend, **second)


def test_two_ports_are_two_servers_unless_the_port_is_declared_free(backend, cassette):
    with Sandbox(cassette, mode="record"):
        recorded = post(backend)

    with Backend() as other:
        with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
            post(other)
        with Sandbox(cassette, mode="record", http={"127.0.0.1:*": {}}, setup=lambda: None):
            assert post(other) == recorded and other.seen == []
            post(other, "/new")
        assert [seen.target for seen in other.seen] == ["/echo", "/new"]


def test_a_cassette_recorded_with_one_client_replays_with_every_other(backend, cassette):
    request = ("POST", f"{backend.url}/gzip?a=1", b'{"a": 1}', {"Content-Type": "application/json"})
    with Sandbox(cassette, mode="record"):
        CLIENTS["requests"](*request)
    for fetch in CLIENTS.values():
        with Sandbox(cassette, mode="replay"):
            assert fetch(*request).json() == {"packed": True}


def test_credentials_never_reach_the_disk_but_do_reach_the_server(backend, cassette):
    secrets = [f"{name}-Zq81xT7mW4pL0vB3" for name in ("header", "custom", "query", "json", "form", "user", "issued")]
    backend.routes["/token"] = lambda handler: handler.reply({"access_token": secrets[6]})

    def agent():
        headers = {"Authorization": f"Bearer {secrets[0]}", "X-Api-Key": secrets[1]}
        post(backend, headers=headers, params={"api_key": secrets[2]}, json={"password": secrets[3]})
        requests.get(backend.url.replace("//", f"//me:{secrets[5]}@"))
        token = post(backend, "/token", data={"client_secret": secrets[4]})["access_token"]
        return post(backend, headers={"Authorization": f"Bearer {token}"})

    with Sandbox(cassette, mode="record"):
        recorded = agent()
    with Sandbox(cassette, mode="replay"):
        assert agent() == recorded

    assert [secret for secret in secrets if secret in cassette.read_text()] == []
    assert backend.seen[0].headers["X-Api-Key"] == secrets[1]
    assert backend.seen[3].headers["Authorization"] == f"Bearer {secrets[6]}"


def test_replay_works_on_a_machine_that_lacks_the_secret(backend, cassette, monkeypatch):
    for mode, token in (("record", "real-Zq81xT7mW4pL0vB3"), ("replay", "dummy")):
        monkeypatch.setenv("SHOP_TOKEN", token)
        with Sandbox(cassette, mode=mode):
            assert post(backend, headers={"Authorization": f"Bearer {token}"})["number"] == 1


def test_a_login_that_is_caught_up_gives_live_calls_the_new_session(backend, cassette):
    sessions = []

    def login(handler):
        sessions.append(f"{SESSION}{len(sessions)}")
        handler.reply({}, Set_Cookie=f"session={sessions[-1]}; Path=/")

    backend.routes["/login"] = login
    for page in ("/a", "/b"):
        with Sandbox(cassette, mode="record", setup=lambda: None), requests.Session() as session:
            session.post(f"{backend.url}/login")
            session.get(backend.url + page)

    assert backend.seen[-1].headers["Cookie"] == f"session={sessions[1]}"


def test_declaring_endpoints_needs_no_new_recording(backend, cassette):
    with Sandbox(cassette, mode="record"):
        found = post(backend, "/search", json={"q": "a", "nonce": "first-nonce"})
        post(backend, "/orders/A100")
        other = requests.get(f"{backend.url}/orders/B200").json()

    endpoints = {
        "POST /search": {"read_only": True, "ignore": ["nonce"]},
        "127.0.0.1/orders/{id}": {"scope": "orders/{id}"},
    }
    with Sandbox(cassette, mode="replay", http=endpoints) as box:
        assert requests.get(f"{backend.url}/orders/B200").json() == other
        assert [post(backend, "/search", json={"nonce": n, "q": "a"}) for n in ("x", "y")] == [found, found]
        post(backend, "/orders/A100")

    assert [write.tool for write in box.outcome.writes] == ["POST 127.0.0.1/orders/{id}"]


def test_a_named_endpoint_takes_options_later_too(backend, cassette):
    with Sandbox(cassette, mode="record", http={"POST /refunds": {"name": "refund"}}):
        first, second = (post(backend, "/refunds", json={"order": order}) for order in "AB")

    scoped = {"POST /refunds": {"name": "refund", "scope": "orders/{order}"}}
    with Sandbox(cassette, mode="replay", http=scoped) as box:
        assert [post(backend, "/refunds", json={"order": order}) for order in "BA"] == [second, first]

    assert [write.tool for write in box.outcome.writes] == ["refund", "refund"]


def test_an_endpoint_shares_scopes_with_function_tools(backend, cassette):
    @tool(read_only=True, scope="users/{email}")
    def plan_of(email):
        return "free"

    endpoints = {"PUT /users/{email}": {"scope": "users/{email}"}}
    with Sandbox(cassette, mode="record", http=endpoints):
        plan_of("a@b.c"), plan_of("d@e.f"), requests.put(f"{backend.url}/users/a%40b.c")

    with pytest.raises(CassetteMiss, match=r"a@b\.c"), Sandbox(cassette, mode="replay", http=endpoints):
        requests.put(f"{backend.url}/users/a%40b.c"), plan_of("d@e.f"), plan_of("a@b.c")


def test_a_field_of_the_path_can_be_ignored(backend, cassette):
    endpoints = {"PUT /uploads/{key}": {"ignore": "key"}}

    record_then_replay(
        cassette, backend, lambda: requests.put(f"{backend.url}/uploads/{uuid.uuid4()}").json(), http=endpoints
    )


def test_a_generated_id_is_translated_in_later_urls_and_bodies(backend, cassette):
    ids = []

    def create(handler):
        ids.append(f"tk_{uuid.uuid4().hex}")
        handler.reply({"id": ids[-1]}, 201, Location=f"/tickets/{ids[-1]}")

    backend.routes["/tickets"] = create
    backend.routes["*"] = lambda handler: handler.reply({})
    options = {"mode": "record", "setup": lambda: None, "http": {"POST /tickets": {"volatile": "id"}}}
    with Sandbox(cassette, **options):
        post(backend, "/tickets")
    with Sandbox(cassette, **options):
        id = post(backend, "/tickets")["id"]
        post(backend, f"/tickets/{id}", params={"about": id}, data={"ticket": id}, files={"f": ("a.bin", BINARY)})

    sent = backend.seen[-1]
    assert (id, sent.target) == (ids[0], f"/tickets/{ids[1]}?about={ids[1]}")
    assert ids[1].encode() in sent.body and BINARY in sent.body
    assert sent.headers["Content-Type"].partition("boundary=")[2].encode() in sent.body


@pytest.mark.parametrize("mode", ["record", "live"])
def test_stubs_answer_without_a_request_and_always_run_is_never_stored(mode, backend, cassette):
    endpoints = {
        "POST /mail": {"stub": {"status": "sent"}, "scope": ()},
        "POST /sms/{number}": {"stub": lambda number, text: {"status": 202, "text": number + text}, "scope": ()},
        "GET /orders/*": {"always_run": True},
    }
    with Sandbox(cassette, mode=mode, http=endpoints):
        assert post(backend, "/mail") == {"status": "sent"}
        sms = requests.post(f"{backend.url}/sms/555", json={"text": "hi"})
        assert requests.get(f"{backend.url}/orders/A100").json()["status"] == "paid"

    assert (sms.status_code, sms.text, len(backend.seen)) == (202, "555hi", 1)
    assert not cassette.exists() or "paid" not in cassette.read_text()


def test_headers_that_change_do_not_make_a_repeated_read_a_change(backend, cassette):
    with Sandbox(cassette, mode="record"):
        for order in "AAB":
            requests.get(f"{backend.url}/orders/{order}")
    with Sandbox(cassette, mode="replay"):
        assert requests.get(f"{backend.url}/orders/B").json()["id"] == "B"


@pytest.mark.parametrize(
    ("endpoints", "complaint"),
    [
        (["POST /search"], "must map endpoints"),
        ({"POST": {}}, "METHOD host/path"),
        ({"GET /search?q=1": {}}, "no query"),
        ({"PSOT /search": {}}, "not an HTTP method"),
        ({"POST /search": True}, "mapping of options"),
        ({"POST /search": {"readonly": True}}, "read_only"),
        ({"POST /orders/{id": {}}, "name in braces"),
        ({"POST /mail": {"stub": "sent"}}, "needs a `scope`"),
        ({"/orders": {"name": "orders"}}, "one method"),
        ({"POST /a": {"name": "x"}, "POST /b": {"name": "x"}}, "both 'x'"),
    ],
)
def test_a_bad_http_option_says_what_is_wrong(endpoints, complaint, cassette):
    with pytest.raises(SandboxError, match=complaint):
        Sandbox(cassette, http=endpoints)


@pytest.mark.parametrize(
    "body",
    [
        b'{"a":1}\n',
        b'{\n  "a": [\n    1\n  ]\n}',
        b'{"url":"a\\/b","name":"\\u00e9\\ud83d\\ude00"}',
        b'{"html":"\\u003cb\\u003e"}',
        b' { "price" : 1.50,\t"big":1E+3, "exact": 0.12345678901234567890123, "id": 123456789012345678901234567890 }',
        b'{"$ref": "#/a", "$class": "x"}',
        b'{"a": NaN}',
        b"caf\xe9",
    ],
)
def test_a_body_replays_byte_for_byte(body, backend, cassette):
    backend.routes["/body"] = lambda handler: handler.reply(body, Content_Type="text/plain")

    assert record_then_replay(cassette, backend, lambda: requests.get(f"{backend.url}/body").content) == body


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(values, st.sampled_from([None, 0, 1, 4, "\t"]), st.sampled_from([None, (",", ":"), (" , ", " : ")]))
def test_any_layout_of_json_is_given_back(value, indent, separators):
    body = json.dumps([value], indent=indent, separators=separators, ensure_ascii=False).encode()

    assert json_layout.write([value], json_layout.layout_of(body, [value])) == body


def test_an_answer_can_be_edited_in_the_cassette(backend, cassette):
    with Sandbox(cassette, mode="record"):
        requests.get(f"{backend.url}/orders/A100")
    cassette.write_text(cassette.read_text().replace('"paid"', '"lost in the post"'))

    with Sandbox(cassette, mode="replay"):
        assert requests.get(f"{backend.url}/orders/A100").json()["status"] == "lost in the post"


def test_a_recorded_request_can_be_sent_again_with_no_agent(backend, cassette):
    with Sandbox(cassette, mode="record") as box:
        post(backend, "/orders/A100", params={"a": "b c"}, json={"amount": 42}, headers={"X-Tenant": "t"})
    [call] = box.outcome.calls

    _, invoke = rebuild(Endpoints(), call.tool, call.args)

    assert invoke(call.args)["json"] == {"refunded": "A100"}
    first, again = (
        (s.method, s.target, json.loads(s.body), s.headers["X-Tenant"], s.headers["Content-Type"]) for s in backend.seen
    )
    assert first == again
    assert rebuild(Endpoints(), "fetch", call.args) is None


def test_boto3_records_and_replays_and_its_signatures_are_accepted(backend, cassette):
    objects = {}

    def bucket(handler):
        if handler.command == "PUT":
            objects[handler.path] = handler.body
        handler.reply(
            objects[handler.path] * (handler.command == "GET"), 200 if has_true_signature(handler, "s3") else 403
        )

    backend.routes["*"] = bucket
    s3 = aws("s3", backend)

    @tool(read_only=True)
    def size_of(key):
        return len(s3.get_object(Bucket="b", Key=key)["Body"].read())

    def agent():
        s3.put_object(Bucket="b", Key="k", Body=io.BytesIO(BINARY))
        return s3.get_object(Bucket="b", Key="k")["Body"].read(), size_of("k"), datetime.now(UTC).year

    assert record_then_replay(cassette, backend, agent, clock=LONG_AGO) == (BINARY, len(BINARY), 2020)
    assert "Signature" not in cassette.read_text() and "AKIA" not in cassette.read_text()


def test_an_aws_request_whose_id_was_translated_is_signed_again(backend, cassette):
    def queue(handler):
        handler.reply({"QueueUrl": f"queue-{uuid.uuid4()}"}, 200 if has_true_signature(handler, "sqs") else 403)

    backend.routes["*"] = queue
    sqs, options = aws("sqs", backend), {"mode": "record", "setup": lambda: None, "volatile": "QueueUrl"}
    with Sandbox(cassette, **options):
        sqs.create_queue(QueueName="q")
    with Sandbox(cassette, **options):
        url = sqs.create_queue(QueueName="q")["QueueUrl"]
        sqs.purge_queue(QueueUrl=url)

    assert url.encode() not in backend.seen[-1].body


def test_a_jwt_minted_on_the_frozen_clock_is_accepted_and_matches_by_its_subject(backend, cassette):
    backend.routes["/who"] = lambda handler: handler.reply(
        {"user": jwt.decode(handler.headers["Authorization"].split()[1], KEY, ["HS256"])["sub"]}
    )

    def ask_as(user):
        now = datetime.now(UTC)
        token = jwt.encode({"sub": user, "iat": now, "exp": now + timedelta(minutes=5), "jti": uuid.uuid4().hex}, KEY)
        assert jwt.decode(token, KEY, ["HS256"])["sub"] == user
        return requests.get(f"{backend.url}/who", headers={"Authorization": f"Bearer {token}"}).json()["user"]

    @tool(read_only=True)
    def ask_in_a_tool():
        token = jwt.encode({"sub": "carol", "exp": time.time() + 60}, KEY)
        return requests.get(f"{backend.url}/who", headers={"Authorization": f"Bearer {token}"}).json()["user"]

    with Sandbox(cassette, mode="record", clock=LONG_AGO):
        assert [ask_as("alice"), ask_as("bob"), ask_in_a_tool()] == ["alice", "bob", "carol"]
    with Sandbox(cassette, mode="replay"):
        assert [ask_as("bob"), ask_as("alice")] == ["bob", "alice"]
    assert "eyJ" not in cassette.read_text()


def test_a_graphql_mutation_is_a_write_even_on_a_read_only_endpoint(backend, cassette):
    with Sandbox(cassette, mode="record", http={"POST /graphql": {"read_only": True}}) as box:
        for query in (
            "{ order { status } }",
            "mutation testing",
            "# Refund\nmutation Refund($id: ID) { refund(id: $id) }",
            "mutation Refund  # at once\n{ refund }",
        ):
            post(backend, "/graphql", json={"query": query})
        post(backend, "/graphql", data="mutation { refund }")
        post(backend, "/graphql", data={"query": "mutation { refund }"})

    assert [call.write for call in box.outcome.calls] == [False, False, True, True, True, True]


BASIC = {"password": lambda key: ("ann", key), "user": lambda key: (key, "")}


@pytest.mark.parametrize("auth", BASIC.values(), ids=BASIC)
@pytest.mark.parametrize("elsewhere", ["other-Lp0Xw7RtY5bHs2Jd", ""])
def test_basic_credentials_replay_on_a_machine_with_another_key_or_none(
    auth, elsewhere, backend, cassette, monkeypatch
):
    for mode, key in (("record", "real-Zq81xT7mW4pL0vB3"), ("replay", elsewhere)):
        monkeypatch.setenv("SHOP_KEY", key)
        with Sandbox(cassette, mode=mode):
            assert post(backend, auth=auth(key or "dummy"))["number"] == 1
    assert "Zq81xT7mW4pL0vB3" not in cassette.read_text()


@pytest.mark.parametrize("auth", BASIC.values(), ids=BASIC)
def test_a_token_from_an_answer_reaches_the_server_inside_basic_credentials(auth, backend, cassette):
    backend.routes["/token"] = lambda handler: handler.reply({"access_token": SESSION})
    with Sandbox(cassette, mode="record"):
        post(backend, auth=auth(post(backend, "/token")["access_token"]))

    assert b64decode(backend.seen[-1].headers["Authorization"][6:]).decode() == ":".join(auth(SESSION))


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("params", "key"),
        ("params", "appid"),
        ("headers", "X-Functions-Key"),
        ("headers", "Session-Id"),
        ("headers", "DD-APPLICATION-KEY"),
        ("data", "key"),
        ("data", "code"),
    ],
)
def test_a_key_under_a_plain_name_is_hidden(part, name, backend, cassette):
    key = "Zq81xT7mW4pL0vB3c9"
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            post(backend, **{part: {name: key, "grant_type": "any"}})

    assert key not in cassette.read_text()
    assert key in f"{backend.seen[0].target} {backend.seen[0].headers} {backend.seen[0].body}"


@pytest.mark.parametrize("path", ["/cart;jsessionid={}", "/bot123456:{}/getMe", "/api/webhooks/123/{}"])
def test_a_credential_in_the_path_is_hidden(path, backend, cassette):
    key = "Zq81xT7mW4pL0vB3c9"
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode):
            post(backend, path.format(key))

    assert key not in cassette.read_text()
    assert [seen.target for seen in backend.seen] == [path.format(key)]


def test_a_presigned_url_matches_whenever_it_was_signed(backend, cassette):
    for mode, seconds in (("record", 60), ("replay", 90)):
        with Sandbox(cassette, mode=mode):
            url = aws("s3", backend).generate_presigned_url("get_object", {"Bucket": "orders", "Key": "A100"}, seconds)
            assert requests.get(url).json()["status"] == "paid"

    assert len(backend.seen) == 1


def test_amounts_that_a_float_cannot_tell_apart_do_not_match(backend, cassette):
    with Sandbox(cassette, mode="record"):
        post(backend, data='{"amount": 1.000000000000000001}')

    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        post(backend, data='{"amount": 1.000000000000000002}')


@pytest.mark.parametrize(
    "body",
    [rb'{"a":"caf\u00E9 \u0022x\u0022 \u002B1 \\","b":1E+5}', rb'{"url":"/?a\u003d1\u0026b"}', rb'["\/ \\u00e9"]'],
    ids=[".NET", "Gson", "PHP"],
)
def test_a_servers_own_escapes_are_given_back(body, backend, cassette):
    backend.routes["*"] = lambda handler: handler.reply(body)
    with Sandbox(cassette, mode="record") as box:
        assert requests.get(backend.url).content == body

    assert box.outcome.calls[0].result["json"] == json.loads(body)


def test_the_key_of_a_record_is_not_taken_for_a_credential(backend, cassette):
    backend.routes["/file"] = lambda handler: handler.reply(
        {"key": "9e107d9d372bb6826bd81d35", "parent": "report-2024"}
    )
    with Sandbox(cassette, mode="record"):
        listed = post(backend, "/file")
        assert [post(backend, "/file", params={"key": key}) for key in listed.values()] == [listed, listed]


def test_a_load_balancers_cookie_does_not_fix_the_order_of_reads(backend, cassette):
    backend.routes["*"] = lambda handler: handler.reply({}, Set_Cookie=f"AWSALB={uuid.uuid4().hex}; Path=/")
    for mode, pages in (("record", "ab"), ("replay", "ba")):
        with Sandbox(cassette, mode=mode), requests.Session() as session:
            assert [session.get(f"{backend.url}/{page}").status_code for page in pages] == [200, 200]

    assert [seen.headers["Cookie"] for seen in backend.seen] == [None, None]


def test_a_client_that_outlives_a_trial_logs_in_as_a_new_one_would(backend, cassette):
    backend.routes["/login"] = lambda handler: handler.reply({}, Set_Cookie=f"session={SESSION}; Path=/")
    backend.routes["/form"] = lambda handler: handler.reply({}, Set_Cookie="csrftoken=Lp0Xw7RtY5bHs2Jd; Path=/")
    with requests.Session() as session:
        for mode in ("record", "replay"):
            with Sandbox(cassette, mode=mode, http={"GET /form": {"ignore": ["cookie"]}}):
                session.get(f"{backend.url}/form")
                assert session.post(f"{backend.url}/login").ok and session.get(f"{backend.url}/me").ok

    assert backend.seen[1].headers["Cookie"] == "csrftoken=Lp0Xw7RtY5bHs2Jd"
    assert len(backend.seen) == 3


def test_an_ignored_header_or_parameter_may_also_be_absent(backend, cassette):
    with Sandbox(cassette, mode="record"):
        recorded = post(backend, headers={"X-Tenant": "a"})
    with Sandbox(cassette, mode="replay", http={"POST /echo": {"ignore": ["x-tenant", "t"]}}):
        assert post(backend, params={"t": 1}) == recorded
