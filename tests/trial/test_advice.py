"""A suggestion is made only if the recordings support it, and a command is offered only if it can work."""

import pytest

from replaybox import CassetteMiss, Sandbox, tool


def miss_after(cassette, recorded, replayed, **options):
    for play in recorded:
        with Sandbox(cassette, mode="record", **options):
            play()
    with pytest.raises(CassetteMiss) as miss, Sandbox(cassette, mode="replay", **options):
        replayed()
    return str(miss.value).replace(cassette.parent.name, "")


@pytest.mark.parametrize("is_logged", [False, True])
def test_read_only_is_suggested_only_for_a_tool_that_left_the_snapshot_alone(cassette, project, is_logged):
    log = []
    get_page = tool(lambda url: is_logged and log.append(url), name="get_page")
    hooks = {"setup": log.clear, "snapshot": lambda: {"log": log}}
    message = miss_after(cassette, [lambda: (get_page("a"), get_page("b"))], lambda: get_page("b"), **hooks)
    assert ("read_only" in message) != is_logged


@pytest.mark.parametrize(
    ("effect", "options", "is_suggested"),
    [
        (lambda state, text: state.update(note=text), {}, True),
        (lambda state, text: "sent", {}, True),
        (lambda state, text: [text], {}, False),
        (lambda state, text: "found", {"read_only": True}, False),
        (lambda state, text: state.pop(text.split()[-1]), {}, False),
    ],
    ids=["stored", "acknowledged", "searched for", "read", "acted on"],
)
def test_ignore_is_suggested_only_for_text_that_a_write_passes_on(cassette, project, effect, options, is_suggested):
    state = {}
    run = tool(lambda text: effect(state, text), name="run", **options)
    hooks = {"setup": lambda: state.update(customers=1, orders=1), "snapshot": lambda: state}
    message = miss_after(cassette, [lambda: run("delete the customers")], lambda: run("delete the orders"), **hooks)
    assert "Nearest" in message and ('add ignore=["text"]' in message) == is_suggested


def test_ignore_is_not_suggested_where_two_recordings_contradict_it(cassette, project):
    state = {}
    post = tool(lambda text: state.update(note=text) or {"flagged": "free" in text}, name="post")
    recorded = [lambda: post("free money"), lambda: post("good morning")]
    message = miss_after(cassette, recorded, lambda: post("good evening"), setup=state.clear, snapshot=lambda: state)
    assert "ignore" not in message


def test_a_long_difference_is_cut_around_where_it_differs(cassette):
    run = tool(lambda sql: 1, name="run", read_only=True)
    start, end = "SELECT " + "a, " * 90, " ORDER BY " + "b, " * 90
    message = miss_after(cassette, [lambda: run(f"{start}FROM users{end}")], lambda: run(f"{start}FROM orders{end}"))
    assert "FROM users" in message and "FROM orders" in message


@pytest.mark.parametrize("setup", ["None", "lambda task: None"])
def test_recording_is_offered_only_where_it_can_work(project, setup):
    source = f"""
        import os
        from replaybox import Suite, Task, tool

        pay = tool(lambda amount: amount, name="pay")
        tasks = [Task("t", "", lambda outcome: True)]
        suite = Suite("s", lambda trial: pay(os.environ["AMOUNT"]), tasks, setup={setup})
    """
    project.write("suite.py", source)
    project.sandbox("record", "suite.py", env={"AMOUNT": "1"}, code=0)
    output = project.sandbox("eval", "suite.py", env={"AMOUNT": "2"}, code=3).stdout
    assert ("--record" in output, "Pass a `setup`" in output) == (setup != "None", setup == "None")
