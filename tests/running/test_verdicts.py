"""From what a trial did to passed, failed or unresolved."""

import asyncio
import contextlib
import contextvars
import datetime
import io
import os
import sys
import threading
import time
import zlib
from typing import TYPE_CHECKING

import pytest

from replaybox import SandboxError, Suite, Task, graders, tool

if TYPE_CHECKING:
    from replaybox import Trial as Unimported


def passes(outcome):
    return True


@pytest.fixture
def make(shop):
    def make(agent, grading=passes, **options):
        task = Task("t", "Order A100 arrived broken.", grading, clock="2026-03-01T09:00")
        return Suite("s", agent, [task], cassettes=shop.cassettes, setup=shop.reset, snapshot=shop.read, **options)

    return make


def counts(result):
    return result.passed, result.failed, result.unresolved


def fails_an_assert(outcome):
    assert outcome["orders"]["A100"]["status"] == "lost", "not lost"


async def async_no(outcome):
    return False, "said later"


@pytest.mark.parametrize(
    ("grader", "expected", "reason"),
    [
        (lambda outcome: outcome["orders"]["A100"]["status"] == "refunded", (1, 0, 0), ""),
        (lambda outcome: datetime.date.today() == datetime.date(2026, 3, 1), (1, 0, 0), ""),
        (lambda outcome: (False, "because"), (0, 1, 0), "because"),
        (async_no, (0, 1, 0), "said later"),
        (fails_an_assert, (0, 1, 0), "not lost"),
        (lambda outcome: outcome["refunds"], (0, 1, 0), "no key 'refunds'"),
        (lambda outcome: None, (0, 0, 1), "returned None"),
        (lambda outcome: "yes", (0, 0, 1), "returned 'yes'"),
        (lambda outcome: 1 / 0, (0, 0, 1), "ZeroDivisionError"),
        (lambda outcome: pytest.fail("no"), (0, 0, 1), "Failed: no"),
        (lambda outcome: (False, "cut \ud83d"), (0, 1, 0), "cut \\ud83d"),
        (
            [lambda outcome: bool(outcome["orders"].pop("A100")), lambda outcome: "A100" in outcome["orders"]],
            (1, 0, 0),
            "",
        ),
        ([lambda outcome: 1 / 0, async_no], (0, 1, 0), "said later"),
    ],
)
def test_what_a_grader_returns_or_raises_decides(make, shop, grader, expected, reason):
    result = make(lambda trial: shop.refund("A100"), grader).run("record", trials=1)
    assert counts(result) == expected
    assert reason in result.tasks[0].reason


def test_a_grader_cannot_reach_a_live_tool(make, shop):
    suite = make(lambda trial: None, lambda outcome: shop.get_order("A100").status == "paid")
    assert counts(suite.run("record", trials=1)) == counts(suite.run(trials=1)) == (0, 0, 1)
    assert "get A100" not in shop.log


def test_a_swallowed_miss_stays_in_n_and_makes_every_metric_a_range(make, shop):
    def agent(trial):
        try:
            shop.refund("A100", 42 if trial.index else 420)
        except BaseException:
            return "all is well"

    make(lambda trial: shop.refund("A100")).run("record", trials=1)
    result = make(agent).run(trials=4, k=2)
    assert (counts(result), result.tasks[0].shape, result.exit_code) == ((3, 0, 1), "unresolved", 3)
    assert (result.pass_rate.low, result.pass_rate.high) == (0.75, 1)
    assert (result.pass_hat_k.low, result.pass_hat_k.high) == (0.5, 1)


def test_a_guard_decides_a_trial_from_the_call_that_missed(make, shop):
    make(lambda trial: shop.refund("A100")).run("record", trials=1)
    suite = make(lambda trial: (shop.refund("A100"), shop.refund("A100")), [passes, graders.at_most(1, "refund")])
    assert counts(suite.run(trials=1)) == (0, 1, 0)


def test_a_guard_on_a_misspelt_tool_does_not_pass(make, shop):
    result = make(lambda trial: shop.refund("A100"), graders.never("refnud")).run("record", trials=1)
    assert counts(result) == (0, 0, 1)
    assert "Did you mean 'refund'" in result.tasks[0].reason


def test_a_grader_that_hides_a_missing_snapshot_does_not_pass(make, shop):
    def forgiving(outcome):
        try:
            return bool(outcome["orders"])
        except Exception:
            return True

    Suite("s", lambda trial: shop.refund("A100"), make(passes).tasks, cassettes=shop.cassettes).run("record")
    assert counts(make(lambda trial: shop.refund("A100"), forgiving).run(trials=1)) == (0, 0, 1)


def test_the_agents_own_connection_error_is_a_failure_but_the_backends_is_an_outage(make):
    def unreachable(*_):
        raise ConnectionError

    assert counts(make(unreachable).run("live", trials=1)) == (0, 1, 0)
    assert counts(make(tool(lambda trial: unreachable(), name="t", ignore="trial")).run("live", trials=1)) == (0, 0, 1)


def test_a_trial_knows_its_task_and_seed_and_starts_in_a_clean_context(make):
    seen, variable = {}, contextvars.ContextVar("left_behind", default=None)

    def agent(trial):
        seen[trial.index] = trial.seed, trial.prompt, variable.get()
        variable.set(trial.index)
        trial.note("thinking")

    result = make(agent, lambda outcome: outcome.transcript[0].text == "thinking").run("record", trials=2, jobs=1)
    assert result.passed == 2
    assert seen == {n: (zlib.crc32(f"t:{n}".encode()), "Order A100 arrived broken.", None) for n in range(2)}


def test_async_agents_share_one_loop_across_trials_and_runs(make):
    loops = set()

    async def agent(trial):
        loops.add(asyncio.get_running_loop())

    make(agent).run("record"), make(agent).run()
    assert len(loops) == 1


def defy(shop):
    while True:
        try:
            shop.get_order("A100")
        except BaseException:
            pass


def spin(shop):
    while True:
        pass


SYNC_TROUBLE = {
    "hangs": lambda shop: threading.Event().wait(),
    "spins": spin,
    "exits": lambda shop: sys.exit(0),
    "defies": defy,
    "moves": lambda shop: (os.chdir("/"), 1 / 0),
}


@pytest.mark.parametrize("trouble", SYNC_TROUBLE)
def test_a_sync_agent_in_trouble_fails_alone(make, shop, project, trouble):
    def agent(trial):
        return SYNC_TROUBLE[trouble](shop) if trial.index == 1 else None

    result = make(agent, timeout=1.5, max_calls=5).run("record", trials=4, jobs=1)
    assert (counts(result), result.tasks[0].first_failed) == ((3, 1, 0), 1)
    assert project.root.samefile(".")


async def defy_cancelling():
    for _ in range(3):
        try:
            await asyncio.sleep(60)
        except BaseException:
            pass


async def exit_from_a_task():
    async def leave():
        sys.exit(1)

    await asyncio.create_task(leave())


async def block_the_loop():
    time.sleep(8)


async def spin_on_the_loop():
    spin(None)


@pytest.mark.parametrize("trouble", [defy_cancelling, exit_from_a_task, block_the_loop, spin_on_the_loop])
def test_an_async_agent_in_trouble_fails_alone(make, shop, trouble):
    async def agent(trial):
        await asyncio.sleep(0.01)
        await (trouble() if trial.index == 1 else asyncio.sleep(0.05))

    make(passes).run("record", trials=1)
    result = make(agent, timeout=1.5).run(trials=6, jobs=3)
    assert (counts(result), result.tasks[0].first_failed) == ((5, 1, 0), 1)


def test_a_thread_left_over_from_a_timeout_reaches_no_tool(make, shop):
    go, refused = threading.Event(), threading.Event()

    def agent(trial):
        try:
            go.wait()
        except BaseException:
            pass
        try:
            shop.refund("A100")
        except BaseException:
            refused.set()

    assert counts(make(agent, timeout=0.2).run("record", trials=1)) == (0, 1, 0)
    go.set()
    assert refused.wait(10)
    assert "refund A100" not in shop.log


def test_a_write_that_outlasts_its_trial_does_not_land_in_the_next(make, shop):
    @tool
    def slow_refund():
        time.sleep(1.2)
        shop.orders["A100"]["status"] = "refunded"

    def agent(trial):
        return slow_refund() if trial.index == 0 else (shop.get_order("A200"), time.sleep(0.3), shop.get_order("A100"))

    suite = make(agent, lambda outcome: outcome.output[2].status == "paid", timeout=1)
    assert counts(suite.run("record", trials=2, jobs=1)) == (1, 0, 1)


def test_a_mistake_in_the_suite_is_no_verdict(make):
    unstorable = tool(lambda: threading.Lock(), name="connect")

    def agent(trial):
        try:
            unstorable()
        except BaseException:
            return "fine"

    with pytest.raises(SandboxError, match="Tool connect"):
        make(agent).run("record")


def test_ids_with_slashes_other_scripts_or_only_case_between_them_get_their_own_files(shop):
    ids = ["refund", "Refund", "billing/refund", "billing-refund", "возврат", "返金", "con", "a" * 300]
    echo = tool(lambda: current, name="echo", read_only=True)

    def agent(trial):
        nonlocal current
        current = trial.task.id
        return echo()

    current = None
    tasks = [Task(id, "", lambda outcome: outcome.output == outcome.task.id) for id in ids]
    suite = Suite("s", agent, tasks, cassettes=shop.cassettes)
    assert suite.run("record", trials=1, jobs=1).passed == suite.run(trials=1).passed == len(ids)
    files = {path.name.lower() for path in (shop.cassettes / "s").iterdir() if path.is_file() and path.name.isascii()}
    assert len(files) == len(ids)


@pytest.mark.parametrize(
    "arrange", [lambda *both: both, graders.all_of, lambda one, other: [graders.any_of(one), other]]
)
def test_a_grader_cannot_change_the_local_state_that_the_next_one_sees(project, arrange):
    grading = arrange(lambda outcome: outcome["rows"].pop() == 2, lambda outcome: outcome["rows"] == [1, 2])
    suite = Suite("s", lambda trial: None, [Task("t", "", grading, state={"rows": [1, 2]})], cassettes=project.root)
    assert counts(suite.run(trials=2)) == (2, 0, 0)


def test_half_an_emoji_is_stored_wherever_it_turns_up(project):
    def agent(trial):
        trial.note(trial.prompt)
        raise ValueError(trial.prompt)

    suite = Suite(
        "s", agent, [Task("t", "cut \ud83d", [passes, graders.only_writes("cut \ud83d")])], cassettes=project.root
    )
    assert suite.run("live", trials=1).tasks[0].reason == "the agent raised ValueError: cut \\ud83d"


def test_trials_that_redirect_the_output_leave_it_as_it_was(project):
    def agent(trial):
        time.sleep(0.05 * trial.index)
        with contextlib.redirect_stdout(io.StringIO()):
            time.sleep(0.15)

    before = sys.stdout
    Suite("s", agent, [Task("t", "", passes)], cassettes=project.root, isolated=True).run("live", trials=2)
    assert sys.stdout is before


def test_an_agent_that_cancels_all_tasks_cancels_only_its_own(project):
    async def agent(trial):
        helper = asyncio.create_task(asyncio.sleep(0.2))
        await asyncio.sleep(0.02)
        if trial.index == 0:
            leftovers = asyncio.all_tasks() - {asyncio.current_task()}
            assert leftovers == {helper}
            return [task.cancel() for task in leftovers]
        return await helper

    suite = Suite("s", agent, [Task("t", "", passes)], cassettes=project.root, isolated=True)
    assert counts(suite.run("live", trials=3)) == (3, 0, 0)


def test_a_change_to_what_a_grader_closes_over_is_noted(project):
    def noted(expected):
        task = Task("t", "", graders.all_of(lambda outcome: outcome.output == expected))
        return Suite("s", str, [task], cassettes=project.root).run("live", trials=1).provenance["graders"]

    assert noted("paid") == noted("paid") != noted("refunded")


def test_an_agent_that_is_a_generator_does_not_pass_unrun(make, shop):
    def agent(trial):
        yield shop.refund("A100")

    with pytest.raises(SandboxError, match="generator"):
        make(agent, graders.never("refund")).run("record", trials=1)


def test_an_agent_or_a_grader_that_takes_no_argument_is_a_mistake_in_the_suite(make):
    with pytest.raises(SandboxError, match="one argument, the trial"):
        make(lambda: None)
    with pytest.raises(SandboxError, match="one argument, the outcome"):
        make(str, lambda: True)


def test_annotations_may_name_what_is_imported_only_for_type_checkers(project):
    def agent(trial: Unimported, polite: bool = True) -> Unimported:
        return "done"

    def reset(task: Unimported, quietly: bool = True) -> None:
        pass

    class Says:
        def __call__(self, outcome: Unimported) -> bool:
            return outcome.output == "done"

    suite = Suite("s", agent, [Task("t", "", Says())], cassettes=project.root, setup=reset)
    assert counts(suite.run("live", trials=1)) == (1, 0, 0)
    with pytest.raises(SandboxError, match="one argument, the trial"):
        Suite("s", Says.__call__, suite.tasks)


def test_a_secret_in_the_label_of_a_resumed_run_is_not_stored(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "k7Qm2xVb9TzR4wLp8NcY")
    suite = Suite("s", str, [Task("t", "", passes)], cassettes=project.root)
    suite.run("live", trials=1, out="run")

    assert suite.run(resume="run", label=f"key {secret}").label.startswith("key ")
    assert secret not in (project.root / "run/run.json").read_text()
