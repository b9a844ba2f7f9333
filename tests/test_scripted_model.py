"""The stand-in model is understood by the real SDKs."""

import json

import anthropic
import openai
import pytest
from scripted_model import Call, Reply, ScriptedModel

REPLY = Reply("Let me look at both orders.", [Call("get_order", order_id="A100" * 9), Call("get_order", order_id="B")])
ASK = [{"role": "user", "content": "Hello"}]


def completions(model, stream):
    api = openai.OpenAI(base_url=model.openai_url, api_key="none").chat.completions
    if stream:
        with api.stream(model="m", messages=ASK) as events:
            answer = events.get_final_completion()
    else:
        answer = api.create(model="m", messages=ASK)
    message = answer.choices[0].message
    return (
        message.content,
        [json.loads(c.function.arguments) for c in message.tool_calls],
        answer.usage.completion_tokens,
    )


def responses(model, stream):
    api = openai.OpenAI(base_url=model.openai_url, api_key="none").responses
    if stream:
        with api.stream(model="m", input="Hello") as events:
            answer = events.get_final_response()
    else:
        answer = api.create(model="m", input="Hello")
    return answer.output_text, [json.loads(call.arguments) for call in answer.output[1:]], answer.usage.output_tokens


def messages(model, stream):
    api = anthropic.Anthropic(base_url=model.url, api_key="none").messages
    if stream:
        with api.stream(model="m", max_tokens=9, messages=ASK) as events:
            answer = events.get_final_message()
    else:
        answer = api.create(model="m", max_tokens=9, messages=ASK)
    return answer.content[0].text, [call.input for call in answer.content[1:]], answer.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [completions, responses, messages])
def test_each_sdk_reads_the_scripted_text_calls_and_usage(ask, stream):
    with ScriptedModel(lambda chat: {"Hello": REPLY}[chat.prompt]) as model:
        assert ask(model, stream) == (REPLY.text, [call.arguments for call in REPLY.calls], 5)


def test_a_scripted_status_reaches_the_sdk_as_an_error():
    with ScriptedModel(lambda chat: 429) as model, pytest.raises(openai.RateLimitError):
        completions(model, stream=False)
