"""What becomes of an imported task: its draft, its replay, importing again and recording."""

import json
from pathlib import Path

import pytest
from support.traces import SHOP, TRACE, answers, call, chat, files, otlp, refund_spans, write

from replaybox._runs.folders import find_run

OWN_TASKS = 'suite = Suite("shop", agent, [Task("t", "Hi", [bool])], redact=["Ann Lee"], setup=lambda task: None)'
IMPORTED = 'suite = Suite("shop", agent, load_tasks("tasks.yaml"), setup=lambda task: None)'
OUTPUT = [2026, "7", "2026-03-16"]


@pytest.fixture
def shop(project):
    project.write("shop.py", SHOP, OWN_TASKS)
    write("t.json", otlp(*refund_spans()))
    return lambda *options, code=0: project.sandbox("import", "t.json", "--into", "in", *options, code=code).stdout


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def sent():
    return Path("live.log").read_text().split() if Path("live.log").exists() else []


def test_a_trace_replays_with_its_types_and_its_time_and_says_where_it_came_from(project, shop):
    shop("--suite", "shop.py")

    project.sandbox("eval", "in", "-n", 1, code=0)

    trial = find_run("last").trial(TRACE, 0)
    assert (trial.verdict, trial.output, sent()) == ("passed", OUTPUT, [])
    assert 'args: {"order_id": "A100", "amount": "42.50"}' in Path("in/tasks.yaml").read_text()
    shown = project.sandbox("show", f"in/cassettes/imported/{TRACE}.jsonl", code=0).stdout
    assert f"imported from t.json, trace {TRACE}" in shown


def test_with_no_suite_a_tool_gets_its_types_when_it_is_called_and_importing_again_drafts_only_writes(project, shop):
    assert "Put your agent in in/suite.py" in shop()
    edit("in/suite.py", "\n\nsuite = ", "\nfrom shop import agent\nsuite = ")

    project.sandbox("eval", "in", "-n", 1, code=0)

    assert (find_run("last").trial(TRACE, 0).output, sent()) == (OUTPUT, [])
    assert "get_order" in Path("in/tasks.yaml").read_text()
    assert "1 brought up to date" in shop()
    assert "get_order" not in Path("in/tasks.yaml").read_text()


def test_a_draft_of_a_failure_forbids_its_writes_and_gates_only_once_its_mark_is_gone(project, shop):
    project.write("in/suite.py", SHOP, IMPORTED)
    shop("--failed")

    project.sandbox("eval", "in", "-n", 1, code=0)
    assert "expected no call of refund" in find_run("last").trial(TRACE, 0).reason
    edit("in/tasks.yaml", "  draft: true\n", "")
    project.sandbox("eval", "in", "-n", 1, code=1)


def test_importing_again_changes_nothing_and_spares_edits_and_tasks_of_the_users_own(project, shop):
    own = "tasks:\n  - {id: own, prompt: Hi, graders: [never: refund]}  # Mine."
    project.write("in/tasks.yaml", own)
    shop()
    first = files()

    assert "1 already imported" in shop()
    assert files() == first
    edit("in/tasks.yaml", "arrived broken", "is late")
    edited = files()
    assert "edited since" in shop("--failed", "--suite", "shop.py")
    assert files() == edited and Path("in/tasks.yaml").read_text().startswith(own)


def test_redact_applies_and_a_read_that_is_left_out_costs_no_other_call(project, shop):
    spans = call("s0", "balance", {}, "plenty", at=5), call("s3", "note", {"text": "Ann Lee called"}, "ok", at=30)
    write("t.json", otlp(*spans, *refund_spans()))

    output = shop("--suite", "shop.py", code=3)

    assert "span s0: balance is left out: its result cannot be read as the type" in output and "3 calls" in output
    assert b"Ann Lee" not in b"".join(files().values())


def test_a_poll_replays_its_answers_in_order(project, shop):
    project.write("shop.py", SHOP, "agent = lambda trial: [balance() for _ in range(4)]", OWN_TASKS)
    write("t.json", otlp(chat(), *(call(f"s{at}", "balance", {}, left, at=at) for at, left in enumerate([5, 5, 9], 1))))
    shop("--suite", "shop.py")

    project.sandbox("eval", "in", "-n", 1, code=0)

    assert find_run("last").trial(TRACE, 0).output == [5, 5, 9, 9]


def test_recording_sends_a_traces_write_again_only_from_the_start_that_it_read(project, shop):
    shop("--suite", "shop.py")

    elsewhere = project.sandbox("record", "in", env={"MORE": "1", "STATUS": "shipped"}, code=3)
    project.sandbox("verify", "in", env={"STATUS": "shipped"}, code=1)

    assert "refund" not in sent(), elsewhere.stdout
    project.sandbox("record", "in", env={"MORE": "1"}, code=0)
    assert "refund" in sent() and find_run("last").trial(TRACE, 0).output == [*OUTPUT, 58]
    recorded = files()
    shop("--suite", "shop.py")
    assert files() == recorded


@pytest.mark.parametrize("has_setup", [True, False])
@pytest.mark.parametrize("result", ["7", None])
def test_a_write_that_no_read_came_before_is_never_sent_again(project, shop, has_setup, result):
    agent = 'agent = lambda trial: [refund("A100", Decimal(1)), balance()]'
    project.write("shop.py", SHOP, agent, OWN_TASKS if has_setup else OWN_TASKS.replace("lambda task: None", "None"))
    write("t.json", otlp(chat(), call("s1", "refund", {"order_id": "A100", "amount": 1}, result, at=5)))
    shop("--suite", "shop.py", code=0 if result else 3)

    project.sandbox("record", "in", "--json", "r.json", code=3)

    assert "refund" not in sent() and json.loads(Path("r.json").read_text())["unresolved"] == 1


def test_a_terminal_gets_a_progress_bar(project, shop):
    output = project.sandbox("import", "t.json", "--into", "in", env={"FORCE_COLOR": "1", "TERM": "xterm"}, code=0)

    assert "importing" in output.stderr and "100%" in output.stderr


def test_an_agent_that_makes_its_tools_gets_the_tasks_files_and_skips_what_answers_by_itself(project, shop):
    project.write(
        "shop.py",
        """
        from replaybox import Suite, Task, wrap

        def agent(trial):
            def note(text): ...
            def look_up(order_id): ...
            def refund(order_id):
                raise SystemExit("live")

            options = {"note": {"always_run": True}, "look_up": {"read_only": True}}
            tools = wrap({"note": note, "look_up": look_up, "refund": refund}, tools=options)
            return [(trial.dir / "policy.txt").read_text(), tools["refund"]("A100")]

        tasks = [Task(id, "", bool, files={"policy.txt": "60 days"}, state={"id": id}) for id in "ab"]
        suite = Suite("shop", agent, tasks, http={"POST /tickets": {"name": "open_ticket", "stub": {}, "scope": ()}})
        """,
    )
    order = {"order_id": "A100"}
    made = [("note", {"text": "hi"}, "ok"), ("look_up", order, "paid"), ("open_ticket", {"why": "x"}, "ok")]
    spans = [call(f"s{at}", *each, at=10 * at) for at, each in enumerate([*made, ("refund", order, "done")], 1)]
    write("t.json", otlp(chat(), *spans))
    shop("--suite", "shop.py", "--failed")

    project.sandbox("eval", "in", "-n", 1, code=0)

    trial = find_run("last").trial(TRACE, 0)
    assert (trial.verdict, trial.output, bool(trial.final.local)) == ("failed", ["60 days", "done"], False)
    assert 'never: {tool: "open_ticket", args: {}}' in Path("in/tasks.yaml").read_text()


def observed(id, kind, name, args, kwargs, output):
    """A call of a function that has Langfuse's `observe`."""
    given = {"input": {"args": args, "kwargs": kwargs}, "output": output}
    return {"id": id, "traceId": "t", "type": kind, "name": name, "startTime": f"2026-03-16T10:00:0{id}Z"} | given


def test_a_function_that_langfuse_observed_gets_its_arguments_names_and_no_stand_in_is_stored(shop):
    write(
        "t.json",
        observed("0", "SPAN", "handle", ["Refund A100."], {}, "Done."),
        observed("1", "TOOL", "refund", ["A100"], {"amount": "42.50"}, "7"),
        observed("2", "TOOL", "price", [], {}, {"total": "<Decimal>"}),
    )

    assert "refund is left out: its arguments are given without names" in shop(code=3)
    Path("in").rename("unnamed")
    assert "price is left out: its result is absent or hidden" in shop("--suite", "shop.py", code=3)

    assert [(tool, args["order_id"], result) for tool, args, result in answers()] == [("refund", "A100", "7")]
    assert 'prompt: "Refund A100."' in Path("in/tasks.yaml").read_text()
