"""The real clients of Stripe, Google, LiteLLM and AWS, against servers on loopback."""

import asyncio
import json
import time
import uuid
from base64 import urlsafe_b64decode
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.aws import aws
from support.http_backend import backend as backend
from support.http_backend import record_then_replay
from support.model_clients import HELLO, said, stored, suite_of
from support.releases import needs

from replaybox import Sandbox, tool

genai = pytest.importorskip("google.genai")
service_account = pytest.importorskip("google.oauth2.service_account")
stripe = pytest.importorskip("stripe")

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.filterwarnings("ignore:.*(TypedDict|ClientSession)")]

GEMINI_REPLY = {
    "candidates": [{"content": {"role": "model", "parts": [{"text": "ok"}]}}],
    "usageMetadata": {"promptTokenCount": 7, "candidatesTokenCount": 3},
}


def kept(run):
    [record] = stored(run)
    return record.verdict, said(record), record.input_tokens, record.output_tokens


def test_stripe_replays_a_sequence_of_calls_and_a_declined_card(backend, cassette):
    backend.routes["*"] = lambda handler: handler.reply(
        {"id": "cus_1", "object": "customer"}, Request_Id=f"req_{uuid.uuid4().hex}"
    )
    declined = {"error": {"type": "card_error", "code": "card_declined", "message": "Declined."}}
    backend.routes["/v1/charges"] = lambda handler: handler.reply(declined, 402)
    client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": backend.url}).v1

    def agent():
        customer = client.customers.create({"name": "Ann"})
        with pytest.raises(stripe.CardError):
            client.charges.create({"amount": 5, "customer": customer.id})
        return client.customers.retrieve(customer.id).id

    assert record_then_replay(cassette, backend, agent) == "cus_1"


@pytest.mark.parametrize("awaited", [False, True], ids=["sync", "async"])
def test_vertex_signs_in_by_default_under_an_old_clock(backend, awaited):
    issued = []

    def issue(handler):
        [assertion] = parse_qs(handler.body.decode())["assertion"]
        if json.loads(urlsafe_b64decode(assertion.split(".")[1] + "=="))["exp"] < time.time():
            return handler.reply({"error": "invalid_grant"}, 400)
        issued.append(f"ya29.{uuid.uuid4().hex}")
        handler.reply({"access_token": issued[-1], "expires_in": 3599})

    def answer(handler):
        is_signed_in = handler.headers["Authorization"].removeprefix("Bearer ") in issued
        handler.reply(GEMINI_REPLY, 200 if is_signed_in else 401)

    backend.routes = {"/token": issue, "*": answer}
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"client_email": "a@p.example", "private_key": key.decode(), "token_uri": f"{backend.url}/token"}
    look_up = tool(lambda: "paid", name="look_up", read_only=True)

    def suite():
        """Its client keeps the token, so only the first trial signs in."""
        credentials = service_account.Credentials.from_service_account_info(account, scopes=["dummy"])
        options = {"base_url": backend.url}
        client = genai.Client(vertexai=True, project="p", location="l", credentials=credentials, http_options=options)

        def agent(trial):
            reply = (client.aio if awaited else client).models.generate_content(model="m", contents=trial.prompt)
            text = (asyncio.run(reply) if awaited else reply).text
            return look_up() and text

        return suite_of(agent, clock="2021-06-15T10:00:00Z")

    assert suite().run("record", trials=1).passed == 1
    issued.clear()

    assert suite().run("replay", trials=3, jobs=1).passed == 3
    assert len(issued) == 1


def test_gemini_interactions_are_the_model_and_its_files_are_tools(backend):
    needs("google-genai", "2", "an interaction's steps")
    steps = [{"type": "model_output", "content": [{"type": "text", "text": "ok"}]}]
    usage = {"total_input_tokens": 7, "total_output_tokens": 3}
    backend.routes["*"] = lambda handler: handler.reply(
        {"id": "i", "status": "completed", "steps": steps, "usage": usage}
    )
    backend.routes["/v1beta/files/f"] = lambda handler: handler.reply({})
    client = genai.Client(api_key="dummy", http_options={"base_url": backend.url})

    def agent(trial):
        client.files.delete(name="f")
        return client.interactions.create(model="m", input=trial.prompt).steps[0].content[0].text

    suite_of(agent).run("record", trials=1)
    backend.seen.clear()

    turns = ["DELETE 127.0.0.1", ("user", "Hello"), ("assistant", "ok")]
    assert kept(suite_of(agent).run("replay", trials=1, out="run")) == ("passed", turns, 7, 3)
    assert [each.method for each in backend.seen] == ["POST"]


@pytest.mark.parametrize("provider", ["ollama_chat", "openai"])
def test_litellm_makes_no_tool_call_of_its_own(backend, cassette, monkeypatch, provider):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("OLLAMA_API_BASE", backend.url)
    litellm = pytest.importorskip("litellm")

    message = {"role": "assistant", "content": "ok"}
    backend.routes = {
        "/api/show": lambda handler: handler.reply({"template": "tools", "model_info": {}}),
        "/api/chat": lambda handler: handler.reply(
            {"model": "m", "message": message, "done": True, "prompt_eval_count": 7, "eval_count": 3}
        ),
        "*": lambda handler: handler.reply({"choices": [{"message": message}]}),
    }
    for mode in ("record", "replay"):
        with Sandbox(cassette, mode=mode) as box:
            litellm.completion(f"{provider}/{mode}", HELLO, api_base=backend.url, api_key="dummy")

        assert said(box.outcome) == [("user", "Hello"), ("assistant", "ok")]


def test_boto3_keeps_llamas_tokens_and_waits_out_dynamodbs_throttling(backend):
    llama = {"generation": "ok", "prompt_token_count": 7, "generation_token_count": 3, "stop_reason": "stop"}
    replies = iter([({"__type": "com.amazonaws.dynamodb.v20120810#ThrottlingException"}, 400)])
    backend.routes["/"] = lambda handler: handler.reply(*next(replies, [{"Item": {"text": {"S": "Hello"}}}]))
    backend.routes["*"] = lambda handler: handler.reply(llama)
    table, model = aws("dynamodb", backend), aws("bedrock-runtime", backend)

    def agent(trial):
        prompt = table.get_item(TableName="prompts", Key={"id": {"S": "1"}})["Item"]["text"]["S"]
        return json.load(model.invoke_model(modelId="m", body=json.dumps({"prompt": prompt}))["body"])["generation"]

    suite = suite_of(agent, http={"POST /": {"name": "dynamodb", "read_only": True}})
    suite.run("record", trials=1)

    turns = ["dynamodb", ("user", "Hello"), ("assistant", "ok")]
    assert kept(suite.run("replay", trials=1, out="run")) == ("passed", turns, 7, 3)


def test_bedrocks_spent_quota_is_an_outage_although_it_is_a_400(backend):
    backend.routes["*"] = lambda handler: handler.reply({}, 400, X_Amzn_ErrorType="ServiceQuotaExceededException:urn")
    model = aws("bedrock-runtime", backend)
    suite = suite_of(lambda trial: model.converse(modelId="m", messages=[]))

    assert [record.cause for record in stored(suite.run("record", trials=1, out="run"))] == ["outage"]
