"""An MCP server's calls replay from a trace, once its handshake and its list of tools have been recorded."""

import asyncio
from pathlib import Path

import pytest
from mcp import Client
from support.mcp_shop import Shop, events
from support.traces import call, chat, otlp, run_import, write

from replaybox import SandboxError, Suite, load_tasks

pytestmark = pytest.mark.usefixtures("project", "no_known_tools")
A100 = {"order_id": "A100"}
ERROR = "Error executing tool refund: no such order"


def block(text):
    return {"type": "text", "text": text}


def imported(*calls):
    spans = [call(f"s{at}", *each, at=10 * at) for at, each in enumerate(calls, 1)]
    run_import(write("t.json", otlp(chat(), *spans)))


def replay(*calls):
    """What each call gave in replay, and how the run went. No tool of the server may run."""
    shop, results = Shop(Path("shop.log").absolute()), []

    async def talk():
        async with Client(shop.server) as client:
            results[:] = [await client.call_tool(*each) for each in calls]

    folder = Path("in/cassettes").absolute()
    suite = Suite("imported", lambda trial: asyncio.run(talk()), load_tasks("in/tasks.yaml"), cassettes=folder)
    suite.run("record-reads", trials=1)
    result = suite.run("replay", trials=1)
    assert events(shop.log) == []
    return results, result


@pytest.mark.parametrize("shown", [lambda text: text, block, lambda text: [block(text)]])
def test_answers_get_the_servers_defaults_and_structure(shown):
    paid, refunded = '{"status": "paid"}', '{"status":"refunded"}'
    imported(("get_order", A100, shown(paid)), ("refund", A100, shown("42")), ("get_order", A100, shown(refunded)))

    # The first read is skipped, and the default is spelled out.
    results, result = replay(("refund", A100 | {"reason": ""}), ("get_order", A100))

    assert [each.content[0].text for each in results] == ["42", refunded]
    assert [each.structured_content for each in results] == [{"result": "42"}, {"status": "refunded"}]
    assert (result.passed, result.failed) == (0, 0)  # The draft lists a read, which is an error and no failure.


def test_a_read_before_the_write_is_not_given_the_answer_after_it():
    imported(("refund", A100, "done"), ("get_order", A100, {"status": "refunded"}))
    shop = Shop(Path("shop.log").absolute())

    async def agent(trial):
        async with Client(shop.server) as client:
            told.append((await client.call_tool("get_order", A100)).structured_content["status"])

    told = []
    Suite("imported", agent, load_tasks("in/tasks.yaml"), cassettes=Path("in/cassettes").absolute()).run(
        "record-reads", trials=1
    )

    assert (told, events(shop.log)) == ([], [])


def test_an_error_is_an_error_result_and_the_draft_allows_its_attempt():
    imported(("refund", {"order_id": "Z9"}, block(ERROR)), ("refund", A100, block("done")))

    results, result = replay(("refund", {"order_id": "Z9"}), ("refund", A100))

    assert [(each.is_error, each.content[0].text) for each in results] == [(True, ERROR), (False, "done")]
    assert result.passed == 1


def test_structured_content_that_the_trace_lacks_is_not_made_up():
    imported(("get_order", A100, block("It is paid.")))

    with pytest.raises(SandboxError, match=r"line 2: .* lacks the `structuredContent`"):
        replay(("get_order", A100))


def test_the_suites_mcp_option_keeps_a_read_out_of_the_draft(project):
    project.write(
        "shop.py",
        """
        from replaybox import Suite, Task
        suite = Suite("shop", lambda trial: None, [Task("t", "", bool)], mcp={"get_order": {"read_only": True}})
        """,
    )
    spans = call("s1", "get_order", A100, {"status": "paid"}, at=10), call("s2", "refund", A100, "done", at=20)

    project.sandbox("import", write("t.json", otlp(chat(), *spans)), "--into", "in", "--suite", "shop.py", code=0)

    draft = Path("in/tasks.yaml").read_text()
    assert ("refund" in draft.partition("graders:")[2], "get_order" in draft) == (True, False)
