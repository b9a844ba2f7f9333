"""What trials cost, in money and time. The expected prices are the providers' published rates."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from scripted_model import Reply, ScriptedModel
from support.model_clients import HELLO, KEY, STREAMERS, event, gpt

from replaybox import Suite, Task, graders
from replaybox._reports.comparison import remarks
from replaybox._reports.markdown import markdown_text
from replaybox._reports.spreadsheet import trials_csv
from replaybox._reports.usage import money
from replaybox._runs.folders import find_result, find_run
from replaybox._runs.store import result_json

GPT_4O = (1000 * 2.5 + 100 * 10) / 1e6
GPT_4O_MINI = (1000 * 0.15 + 100 * 0.6) / 1e6
pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def model():
    with ScriptedModel(lambda chat: Reply("<verdict>pass</verdict>", input_tokens=1000, output_tokens=100)) as model:
        yield model


def run(agent, grader=lambda outcome: True, trials=1, **options):
    suite = Suite("s", agent, [Task("a", "Hello", [grader]), Task("b", "Hello", [grader])])
    suite.root = Path.cwd()
    return suite.run("live", trials=trials, **options)


def asking(model, *names):
    client = gpt(model)
    return lambda trial: [client.chat.completions.create(model=name, messages=HELLO).id for name in names]


def test_each_model_of_a_trial_is_priced_at_its_own_rate_and_judges_are_apart(model):
    judge = graders.judge("It greets.", graders.openai_model(gpt(model), "gpt-4o-mini"))

    result = run(asking(model, "gpt-4o", "gpt-4o-mini"), judge, trials=3)

    each = GPT_4O + GPT_4O_MINI
    trial = find_run("last").trial("a", 0)
    assert (trial.cost, trial.judge_cost) == pytest.approx((each, GPT_4O_MINI))
    assert result.tasks[0].usage.cost == pytest.approx(3 * each)
    assert (result.usage.cost, result.usage.judge_cost) == pytest.approx((6 * each, 6 * GPT_4O_MINI))
    assert (result.passed, result.usage.trials) == (6, 6)
    assert result.usage.seconds == pytest.approx(sum(each.seconds for each in find_run("last").summaries()))
    assert r"agent \$0.0223 (\$0.00371 a trial), judges \$0.00126" in markdown_text(None, result)
    [row, *_] = csv.DictReader(trials_csv(find_run("last"), result).decode("utf-8-sig").splitlines())
    assert (float(row["cost"]), float(row["judge_cost"])) == pytest.approx((each, GPT_4O_MINI))


def test_a_model_without_a_price_leaves_the_total_unknown(model):
    result = run(asking(model, "gpt-4o", "our-own-model"))

    assert (result.usage.cost, result.usage.unpriced) == (None, ("our-own-model",))
    assert "no price for our-own-model" in markdown_text(None, result)


def test_a_stream_that_gives_no_counts_is_not_free(model):
    model._answer = lambda path, request: (200, "text/event-stream", event("Hi").decode() + "data: [DONE]\n\n")
    result = run(
        lambda trial: len(list(gpt(model).chat.completions.create(model="gpt-4o", messages=HELLO, stream=True)))
    )

    assert (result.usage.cost, result.usage.unpriced) == (None, ("gpt-4o (no token counts)",))


def test_a_streamed_anthropic_reply_is_priced(model):
    def agent(trial):
        client = anthropic.Anthropic(base_url=model.url, api_key=KEY)
        with client.messages.stream(model="claude-haiku-4-5", messages=HELLO, max_tokens=200) as stream:
            return stream.get_final_text()

    assert run(agent).usage.cost == pytest.approx(2 * (1000 * 1 + 100 * 5) / 1e6)


CHAT = {"model": "gpt-4o", "messages": HELLO}
CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
CLAUDE = {"model": "claude-haiku-4-5", "messages": HELLO, "max_tokens": 9}
CACHED = {
    "chat": ("/v1/chat/completions", CHAT, {"usage": CHAT_USAGE}, 200 * 2.5 + 800 * 1.25 + 100 * 10),
    "responses": (
        "/v1/responses",
        {"model": "gpt-4o", "input": "Hello"},
        {"usage": {"input_tokens": 1000, "output_tokens": 100, "input_tokens_details": {"cached_tokens": 800}}},
        200 * 2.5 + 800 * 1.25 + 100 * 10,
    ),
    "anthropic": (
        "/v1/messages",
        CLAUDE,
        {
            "usage": {
                "input_tokens": 9,
                "output_tokens": 4,
                "cache_read_input_tokens": 800,
                "cache_creation_input_tokens": 200,
            }
        },
        9 * 1 + 800 * 0.1 + 200 * 1.25 + 4 * 5,
    ),
    "gemini": (
        "/v1beta/models/gemini-2.5-flash:generateContent",
        {"contents": [{"parts": [{"text": "Hello"}]}]},
        {
            "usageMetadata": {
                "promptTokenCount": 1000,
                "cachedContentTokenCount": 800,
                "candidatesTokenCount": 60,
                "thoughtsTokenCount": 40,
            }
        },
        200 * 0.3 + 800 * 0.03 + 100 * 2.5,
    ),
    "gateway": (
        "/v1/chat/completions",
        CHAT | {"model": "anthropic/claude-haiku-4-5"},
        {"usage": CHAT_USAGE},
        200 * 1 + 800 * 0.1 + 100 * 5,
    ),
}


@pytest.mark.parametrize(("path", "body", "reply", "millionths"), CACHED.values(), ids=CACHED)
def test_cached_tokens_are_priced_at_their_rate(path, body, reply, millionths):
    with ScriptedModel(lambda chat: "") as model:
        model._answer = lambda path, request: (200, "application/json", json.dumps(reply))
        result = run(lambda trial: httpx.post(model.url + path, json=body).status_code)

    assert result.tasks[0].usage.cost == pytest.approx(millionths / 1e6)


@pytest.mark.parametrize("read", STREAMERS.values(), ids=STREAMERS)
def test_a_grader_that_asks_a_model_by_itself_is_counted_with_any_client(model, read):
    body = CHAT | {"stream": True, "stream_options": {"include_usage": True}}

    result = run(lambda trial: "ok", lambda outcome: bool(read(f"{model.openai_url}/chat/completions", body, len)))

    assert (result.passed, result.usage.cost, result.usage.judge_cost) == (2, None, pytest.approx(2 * GPT_4O))


def test_async_trials_that_overlap_each_pay_for_their_own_judge(model):
    async def agent(trial):
        return "ok"

    client = openai.AsyncOpenAI(base_url=model.openai_url, api_key=KEY)
    run(agent, graders.judge("It greets.", graders.openai_model(client, "gpt-4o")), trials=4)

    assert [each.judge_cost for each in find_run("last").summaries()] == pytest.approx([GPT_4O] * 8)


def test_cost_and_time_are_compared_per_trial_with_a_baseline_file(model):
    Path("old.json").write_bytes(result_json(old := run(asking(model, "gpt-4o"), trials=5)))

    new = run(asking(model, "gpt-4o", "gpt-4o"), trials=4, baseline="old.json")

    assert find_result("old.json").usage == old.usage
    lines = list(remarks(new.comparison))
    assert "Cost per trial $0.00350 -> $0.00700 (+100%)" in lines
    assert any(line.startswith("Time per trial ") for line in lines)


def test_a_small_cost_never_reads_as_nothing():
    assert [money(each) for each in (0.0000042, 0.5, 1234.5)] == ["$0.00000420", "$0.500", "$1,234.50"]


def test_the_price_list_is_not_loaded_for_a_run_without_tokens():
    program = (
        "import sys; from replaybox import Suite, Task\n"
        "result = Suite('s', lambda trial: 1, [Task('t', 'Hi', [lambda outcome: True])]).run('live')\n"
        "print(result.usage.cost, 'genai_prices' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None False\n"
