"""What `sandbox import` reads, what it leaves out, and what it refuses."""

import json
import os
import tracemalloc
from pathlib import Path

import pytest
from support.traces import PROMPT, TRACE, answers, call, chat, files, otlp, run_import, span, write

from replaybox import Suite, load_tasks, tool
from replaybox._integrations.traces import json_stream

pytestmark = pytest.mark.usefixtures("project", "no_known_tools")
ARGUMENTS, RESULT = {"sku": "K1"}, {"left": 3}
STOCK = ("stock", ARGUMENTS, RESULT)
A, R = json.dumps(ARGUMENTS), json.dumps(RESULT)
USER = {"role": "user", "content": PROMPT}
OPENAI = [
    {"role": "system", "content": "Be brief."},
    USER,
    {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "stock", "arguments": A}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": R},
]
ANTHROPIC = [
    {"role": "user", "content": [{"type": "text", "text": PROMPT}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "stock", "input": ARGUMENTS}]},
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": R}]}],
    },
]
RESPONSES = [
    USER,
    {"type": "function_call", "id": "fc", "call_id": "1", "name": "stock", "arguments": A},
    {"type": "function_call_output", "call_id": "1", "output": R},
]
OBSERVATIONS = [
    {"id": "o1", "traceId": "t", "type": "GENERATION", "startTime": "2026-03-16T10:00:00Z", "input": [USER]},
    {"id": "o2", "traceId": "t", "type": "TOOL", "name": "stock", "startTime": "2026-03-16T10:00:01Z"}
    | {"input": {"args": [], "kwargs": ARGUMENTS}, "output": R},
]
ASKED_ADK = json.dumps({"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]})
ASKED_OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.contents.0.message_content.type": "text",
    "llm.input_messages.0.message.contents.0.message_content.text": PROMPT,
}


def adk(id, tool, arguments, result):
    content = {"gcp.vertex.agent.tool_call_args": arguments, "gcp.vertex.agent.tool_response": result}
    return span(id, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, **content}, at=5)


def openinference(result):
    attributes = {"openinference.span.kind": "TOOL", "tool.name": "stock", "input.value": A, "output.value": result}
    return span("s1", attributes, at=5)


FORMATS = {
    "otlp": [otlp(chat(), call("s1", *STOCK, at=5))],
    "otlp lines, out of order and repeated": [otlp(call("s1", *STOCK, at=5)), otlp(chat(), call("s1", *STOCK, at=5))],
    "adk": [
        otlp(
            span("c", {"gcp.vertex.agent.llm_request": ASKED_ADK}),
            adk("s1", "stock", A, R),
            adk("s2", "(merged tools)", "N/A", "<not serializable>"),
        )
    ],
    "openinference": [
        otlp(
            span("c", ASKED_OPENINFERENCE),
            openinference(R),
            span("h", {"openinference.span.kind": "TOOL"}, name="handoff to billing"),
        )
    ],
    "model spans alone": [otlp(span("c", {"openinference.span.kind": "LLM", "input.value": json.dumps(OPENAI)}))],
    "langfuse trace": [{"id": "t", "timestamp": "2026-03-16T10:00:00Z", "observations": OBSERVATIONS}],
    "langfuse observations": [{"data": OBSERVATIONS, "meta": {"page": 1}}],
    "openai": [OPENAI],
    "openai request": [{"model": "m", "messages": OPENAI}],
    "openai, a message a line": OPENAI,
    "responses": [RESPONSES],
    "anthropic": [ANTHROPIC],
}


@pytest.mark.parametrize("records", FORMATS.values(), ids=FORMATS)
def test_each_format_is_recognised_by_its_content(records, monkeypatch):
    monkeypatch.setattr(json_stream, "_CHUNK", 7)

    run_import(write("export.txt", *records))

    [task] = load_tasks("in/tasks.yaml")
    assert (task.prompt, answers()) == (PROMPT, [STOCK])
    assert task.clock is None or task.clock.isoformat() == "2026-03-16T10:00:00+00:00"


def test_calls_are_in_the_order_of_their_ends_and_a_sub_agents_calls_take_its_place():
    spans = [
        chat(),
        call("s1", "slow", {}, 1, at=1, until=90),
        call("s2", "quick", {}, 2, at=2, until=9),
        call("s3", "helper", {}, 3, at=3, parent="s2"),
        call("s4", "ask_billing", {}, "done", at=10, until=50),
        span(
            "s5",
            {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps([USER | {"content": "Hi"}])},
            at=11,
            parent="s4",
        ),
        call("s6", "invoice", {}, 6, at=12, parent="s4"),
    ]

    run_import(write("t.json", otlp(*spans)))

    assert [name for name, *_ in answers()] == ["quick", "invoice", "slow"]
    assert load_tasks("in/tasks.yaml")[0].prompt == PROMPT


def failing(message, kind=None):
    found = {"exception.type": kind, "exception.message": message}
    event = {"name": "exception", "attributes": span("", found)["attributes"]}
    return call("s1", "stock", A, None, at=5, status={"code": 2, "message": message}, events=[event] if kind else [])


GAPS = {
    "absent": (call("s1", "stock", None, None, at=5), "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"),
    "cut JSON": (call("s1", "stock", A, '{"left": 3, "note": "fra', at=5), "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
    "cut arguments": (call("s1", "stock", A[:-1], R, at=5), "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"),
    "marked": (call("s1", "stock", A, "Three are... [truncated]", at=5), "cut short"),
    "hidden": (openinference("__REDACTED__"), "OPENINFERENCE_HIDE_OUTPUTS"),
    "adk": (adk("s1", "stock", "{}", "{}"), "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"),
    "timeout": (failing("", "httpx.ReadTimeout"), "outage"),
    "reset": (failing("by peer", "ConnectionResetError"), "outage"),
    "status": (failing("Server error '503 Service Unavailable' for url", "httpx.HTTPStatusError"), "outage"),
    "caught": (call("s1", "stock", A, "Error: 429 Too Many Requests", at=5), "outage"),
}


@pytest.mark.parametrize(("broken", "advice"), GAPS.values(), ids=GAPS)
def test_what_is_no_answer_is_left_out_with_all_that_may_rest_on_it(broken, advice):
    spans = chat(), call("s0", "first", {}, 1, at=2), broken, call("s9", "last", {}, 2, at=9)

    output = run_import(write("t.json", otlp(*spans)), code=3)

    assert answers() == [("first", {}, 1)]
    assert "span s1: stock is left out" in output and advice in output


def test_plain_text_is_cut_if_json_was_cut_to_the_same_length():
    spans = chat(), call("s1", "manual", {}, "x" * 200, at=2), span("other", {"log": '{"a": "' + "x" * 193})

    assert "cut short" in run_import(write("t.json", otlp(*spans)), code=3)


@pytest.mark.parametrize(
    "text", ["[INFO] 3 left", "[1] See below", "Wait...", "1.10", "The timeout is 5 s", "", "{name}"]
)
def test_text_that_only_looks_damaged_is_an_answer(text):
    run_import(write("t.json", otlp(chat(), call("s1", "stock", A, text, at=5))))

    assert answers() == [("stock", ARGUMENTS, text)]


@pytest.mark.parametrize("failed", [failing("'K1'", "KeyError"), failing("KeyError: 'K1'")])
def test_an_error_of_the_tools_own_is_its_answer(failed):
    run_import(write("t.json", otlp(chat(), failed)))

    [(_, _, error)] = answers()
    assert (error["$class"], error["$args"]) == ("builtins:KeyError", ["K1"])


def test_secrets_reach_no_file_even_where_only_a_later_call_names_them():
    password = "Zq81xT7mW4pL0vB3"
    messages = [
        {"role": "user", "content": f"My password is {password}"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "login", "input": {"password": password}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": '{"access_token": "tok_91Hs72Kq0PzLm3"}'},
    ]

    run_import(write("t.json", messages))

    written = b"".join(files().values())
    assert b"login" in written and password.encode() not in written and b"91Hs72Kq0PzLm3" not in written


def test_text_and_numbers_survive_the_task_file():
    text = 'no: #12 "x"\n- \x85\u2028\x7f\x00 é 😀 *a'
    arguments = {"note": text, "tiny": 1e-05, "code": "007", "on": None}
    messages = [USER | {"content": text}, RESPONSES[1] | {"arguments": json.dumps(arguments)}, RESPONSES[2]]

    run_import(write("t.json", messages))

    [task] = load_tasks("in/tasks.yaml")
    assert task.prompt == text
    stock = tool(lambda **arguments: None, name="stock")
    suite = Suite("imported", lambda trial: stock(**arguments), [task], cassettes=Path("in/cassettes").absolute())
    assert suite.run(trials=1).passed == 1


def test_trace_picks_some_and_an_unknown_one_is_an_error():
    write("t.json", otlp(chat(), chat(trace="beef")))

    assert "Did you mean 'beef'" in run_import("t.json", "--trace", "beeg", code=2)
    run_import("t.json", "--trace", TRACE.upper())

    assert [task.id for task in load_tasks("in/tasks.yaml")] == [TRACE]


GOOD = json.dumps(otlp(chat()))
BAD = {
    "prose": ("Dear Ann,\n", "bad line 1: this is not a trace"),
    "other JSON": (GOOD + '\n{"name": "x"}', "bad line 2: this is not a trace"),
    "cut": (f"{GOOD}\n{GOOD}\n{GOOD[:-9]}", "bad line 3: this is not valid JSON"),
    "bad time": (json.dumps(otlp(chat() | {"startTimeUnixNano": "soon"})), "bad line 1: the record"),
    "empty list": ("[]", "holds no trace"),
    "deep": ("[" * 100_000, "nested too deeply"),
    "huge": ('\n{"role": "' + "x" * 3_000_000 + '"}', "bad line 2: the value that starts here is damaged, or larger"),
    "cassette": ("interactions:\n- request: {}\n  response: [\n", "bad line 4: this vcrpy cassette is damaged"),
    "binary": ("\udc8b", "not UTF-8"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_place_and_nothing_is_written(text, message, monkeypatch):
    monkeypatch.setattr(json_stream, "LARGEST_RECORD", 1_000_000)
    Path("bad").write_text(text, errors="surrogateescape")

    assert message in run_import(write("good.json", OPENAI), "bad", code=2)
    assert not Path("in").exists()


def test_a_failure_to_write_takes_back_what_was_written():
    Path(f"in/.tasks.yaml.{os.getpid()}.tmp").mkdir(parents=True)

    run_import(write("t.json", OPENAI), code=2)

    assert files() == {}


def test_memory_does_not_grow_with_the_file():
    def peak(count):
        spans = [
            each
            for at in range(count)
            for each in (chat(trace=f"t{at}"), span("s", {"log": "x" * 100_000}, trace=f"t{at}"))
        ]
        write("t.json", otlp(*spans))
        tracemalloc.start()
        run_import("t.json", "--trace", "t0")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(300) < 1.5 * peak(60)


def test_more_tasks_than_a_task_file_may_hold_are_refused(monkeypatch):
    monkeypatch.setattr("replaybox._importing.importer.MAX_BYTES", 200)

    assert "Pick traces with --trace" in run_import(write("t.json", OPENAI), code=2)
    assert not Path("in").exists()


@pytest.mark.parametrize(("amount", "code", "kept"), [(5, 3, ["paid"]), ("not a number", 0, ["paid", "refunded"])])
def test_a_write_that_has_lost_its_span_hides_later_answers_unless_it_was_refused(amount, code, kept):
    @tool
    def refund(amount: int): ...

    messages = [{"role": "user", "content": PROMPT}]
    asked = [("look", {}), ("transfer_to_billing", {}), ("refund", {"amount": amount}), ("look_again", {})]
    for id, (name, arguments) in enumerate(asked):
        messages.append({"role": "assistant", "tool_calls": [{"id": f"c{id}", "name": name, "args": arguments}]})
        messages.append({"role": "tool", "tool_call_id": f"c{id}", "content": "done"})
    model = span("m", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(messages)}, at=30)
    spans = call("s1", "look", {}, "paid", at=10), call("s2", "look_again", {}, "refunded", at=20)

    output = run_import(write("t.json", otlp(*spans, model)), code=code)

    assert [answer for _, _, answer in answers()] == kept
    assert ("refund is left out: the model was given its result, but its span is absent" in output) == bool(code)
