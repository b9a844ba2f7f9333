import asyncio
import copy
import uuid
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaybox import Sandbox, SandboxError, Suite, Task, current_trial, tool
from replaybox import graders as g

pytestmark = pytest.mark.usefixtures("project")

START = {"orders": {"A1": {"status": "paid", "total": Decimal("19.99")}, "A2": {"status": "paid", "total": 5}}}
backend = {}


class Colour(Enum):
    RED = "red"


@dataclass
class Parcel:
    weight: float
    colour: Colour


@tool(read_only=True)
def look_up(order_id):
    return backend["orders"][order_id]


@tool(ignore=["reason"])
def pay_back(order_id, amount=1, reason=""):
    if amount > 100:
        raise ValueError("too much")
    backend["orders"][order_id]["status"] = "refunded"
    backend.setdefault("refunds", []).append({"order": order_id, "amount": amount, "reason": reason})


@tool(always_run=True)
def jot(name, text=""):
    (current_trial().dir / name).write_text(text)


def reset(task):
    backend.clear()
    backend.update(copy.deepcopy(START))


def run(grader, agent=lambda trial: "Done", mode="record", **task):
    """The verdict and reason of one trial."""
    hooks = {"setup": reset, "snapshot": lambda task: backend, "clock": "2026-03-16T10:00:00Z"}
    suite = Suite("graders", agent, [Task("t", "Help.", [grader], **task)], **hooks)
    suite.root = Path.cwd()
    [result] = suite.run(mode, trials=1).tasks
    return ("passed" if result.passed else "failed" if result.failed else "unresolved"), result.reason


def verdict(*arguments, **options):
    return run(*arguments, **options)[0]


def refunding(*calls):
    def agent(trial):
        for arguments in calls:
            try:
                pay_back(*arguments)
            except ValueError:
                continue

    return agent


def replayed(grader, agent):
    """Against a cassette that holds no call, so that the agent's first is a miss."""
    run(lambda outcome: True)
    return run(grader, agent, "replay")


def yes(outcome):
    return True


def no(outcome):
    return False, "no"


def crash(outcome):
    raise RuntimeError("bug")


STATE = {
    "users": {"ann@example.com": {"plan": "pro"}, 7: {"plan": "free"}},
    "parcel": Parcel(0.1 + 0.2, Colour.RED),
    "due": date(2026, 3, 17),
    "rows": [{"id": 1, "sku": "mug", "n": 1}, {"id": 2, "sku": "mug", "n": 2}],
    "tags": {"a", "b"},
    "flag": True,
    "none": None,
    "price": "10.05",
    "numbers": [1, True, "1", 1.0],
}


@pytest.mark.parametrize(
    "grader",
    [
        g.equals("orders.A1.total", 19.99),
        g.equals("orders.A1.total", "19.990"),
        g.equals("orders.A2", {"total": 5.0, "status": "paid"}),
        g.equals("users.ann@example.com.plan", "pro"),
        g.equals(["users", "ann@example.com", "plan"], "pro"),
        g.equals("users.7.plan", "free"),
        g.equals("rows.-1.id", 2),
        g.equals("parcel.colour", "red"),
        g.equals("due", "2026-03-17"),
        g.equals("tags", ["b", "a"]),
        g.equals("none", None),
        g.equals("rows", lambda rows: len(rows) == 2),
        g.subset({"orders": {"A1": {"status": "paid"}}, "rows": [{"id": 1}, {"id": 2}], "parcel": {"colour": "red"}}),
        g.subset({"status": "paid"}, "orders.A2"),
        g.close_to("parcel.weight", 0.3, 1e-9),
        g.close_to("price", 10, 0.05),
        g.close_to("orders.A1.total", 20, relative=0.001),
        g.no_duplicates("rows"),
        g.no_duplicates("rows", by=["sku", "n"]),
        g.only_changed(),
    ],
    ids=lambda grader: grader.__name__,
)
def test_plain_expectations_match_typed_state(grader):
    assert run(grader, state=STATE) == ("passed", "")


@pytest.mark.parametrize(
    ("grader", "reason"),
    [
        (g.equals("orders.A1.status", "refunded"), "orders.A1.status: expected 'refunded', found 'paid'"),
        (g.equals("orders.A9.status", None), "orders.A9.status: expected None, found nothing"),
        (g.equals("orders.A2", {"total": 5}), "orders.A2.status: expected nothing, found 'paid'"),
        (g.equals("flag", 1), "flag: expected 1, found True"),
        (g.equals("orders.A2.total", "5"), "orders.A2.total: expected '5', found 5"),
        (g.equals("tags", ["a", "a"]), "tags: expected ['a', 'a'], found {'a', 'b'}"),
        (g.subset({"rows": [{"id": 1}]}), "rows.1: expected nothing, found {'id': 2, 'sku': 'mug', 'n': 2}"),
        (g.subset({"parcel": {"colour": "blue"}}), "parcel.colour: expected 'blue', found Colour.RED"),
        (g.close_to("price", 10, 0.04), "price: expected 10 +/- 0.04, found '10.05'"),
        (g.close_to("flag", 1, 5), "flag: expected 1 +/- 5, found True"),
        (g.close_to("absent", 0, 5), "absent: expected 0 +/- 5, found nothing"),
        (g.no_duplicates("rows", by="sku"), "rows: expected {'sku': 'mug'} once, found it 2 times"),
        (g.no_duplicates("orders", by="status"), "orders: expected {'status': 'paid'} once, found it 2 times"),
        (g.no_duplicates("numbers"), "numbers: expected 1.0 once, found it 2 times"),
        (g.no_duplicates("rows", by="suk"), "rows: expected every item to have suk, found one without"),
        (g.no_duplicates("rws"), "rws: expected a list or a mapping, found nothing"),
        (g.answer_contains("done", "sorry"), "expected 'sorry' in the answer, found 'Done'"),
        (g.answer_contains("done", match_case=True), "expected 'done' in the answer, found 'Done'"),
        (g.answer_matches(r"\d+"), r"expected a match of /\d+/ in the answer, found 'Done'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_failure_shows_expected_against_found(grader, reason):
    assert run(grader, state=STATE) == ("failed", reason)


def test_answers_are_searched_as_text_and_no_answer_holds_nothing():
    assert verdict(g.answer_matches(r"'total': \d+"), lambda trial: {"total": 42}) == "passed"
    assert verdict(g.answer_contains("STRASSE"), lambda trial: "Straße") == "passed"
    assert verdict(g.answer_contains("no"), lambda trial: None) == "failed"


def test_nothing_else_changed():
    agent = refunding(["A1"])
    assert verdict(g.only_changed("orders.A1", "refunds"), agent) == "passed"
    assert verdict(g.only_changed("orders.*.status", "refunds.0"), agent) == "passed"
    assert verdict(g.only_changed("orders", "refunds.1"), agent) == "failed"
    reason = "orders.A1.status: expected to stay 'paid', found 'refunded'"
    assert run(g.only_changed("orders.A", "refunds"), agent) == ("failed", reason)


def test_a_file_is_a_change_too():
    def agent(trial):
        jot("notes.txt")

    assert verdict(g.only_changed("files.*.txt"), agent, files={"a.md": ""}) == "passed"
    assert verdict(g.only_changed("files.*.md"), agent, files={"a.md": ""}) == "failed"


def test_the_same_state_by_another_route_and_in_other_words_passes_offline():
    grader = g.same_state_as([("pay_back", {"order_id": "A1", "amount": 5, "reason": "as the policy says"})])
    roundabout, wrong = refunding(["A1", 500], ["A1", 5, "it came broken"]), refunding(["A1", 6, "it came broken"])
    for mode in ("record", "replay"):
        assert run(grader, roundabout, mode) == ("passed", "")
        assert run(grader, wrong, mode) == ("failed", "refunds.0.amount: expected 5, found 6")
    assert verdict(g.same_state_as([[pay_back, {"order_id": "A1"}]], ignore="refunds.*.amount"), wrong) == "passed"


@pytest.mark.parametrize("wrap", [lambda grader: grader, g.not_, lambda grader: g.any_of(grader, no)])
def test_reference_calls_that_were_never_recorded_are_a_miss_even_under_not(wrap):
    found, reason = replayed(wrap(g.same_state_as([("pay_back", {"order_id": "A1"})])), lambda trial: None)
    assert (found, reason[:5]) == ("unresolved", "miss:")


def test_expected_writes_come_in_any_order_and_no_more():
    grader = g.expected_writes("pay_back", {"tool": "pay_back", "args": {"order_id": "A1"}})
    assert verdict(grader, refunding(["A1"], ["A2"])) == verdict(grader, refunding(["A2"], ["A1"])) == "passed"
    assert verdict(grader, refunding(["A1"])) == "failed"
    reason = "expected pay_back(order_id='A1'), found pay_back(order_id='A2', amount=2, reason='')"
    assert run(grader, refunding(["A2"], ["A2", 2])) == ("failed", reason)
    extra = refunding(["A1"], ["A2"], ["A2", 3])
    assert run(grader, extra)[1] == "expected no other write, found pay_back(order_id='A2', amount=3, reason='')"
    assert verdict(g.expected_writes([("pay_back", {"amount": 3})], others=True), extra) == "passed"


def test_a_write_that_raised_is_not_the_expected_write_but_may_be_tried_again():
    grader = g.expected_writes(("pay_back", {"order_id": "A1"}))
    assert verdict(grader, refunding(["A1", 500])) == "failed"
    assert verdict(grader, refunding(["A1", 500], ["A1", 5])) == "passed"
    assert verdict(grader, refunding(["A2", 500], ["A1", 5])) == "failed"


def test_a_long_list_of_writes_is_not_tried_on_every_call():
    @tool(stub=None, scope=())
    def book(seat, price): ...

    with Sandbox("unused.jsonl", mode="live") as box:
        for seat in reversed(range(200)):
            book(seat, Decimal(5))
    tried = []
    calls = [("book", {"price": lambda price: tried.append(price) or True, "seat": seat}) for seat in range(200)]
    assert g.expected_writes(calls)(box.outcome)[0]
    assert g.only_writes(calls)(box.outcome)[0]
    assert len(tried) == 400
    assert g.only_writes(("book", {"price": 5}))(box.outcome)[0]


@given(st.lists(st.sets(st.sampled_from("abcde")), min_size=5, max_size=5))
def test_expected_writes_finds_a_pairing_whenever_there_is_one(accepted):
    @tool(stub=None, scope=())
    def mark(letter): ...

    with Sandbox("unused.jsonl", mode="live") as box:
        for letter in "abcde":
            mark(letter)
    grader = g.expected_writes([("mark", {"letter": letters.__contains__}) for letters in accepted])
    possible = any(all(map(set.__contains__, accepted, order, strict=False)) for order in permutations("abcde"))
    assert grader(box.outcome)[0] == possible


@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        (g.never(pay_back), "expected no call of pay_back, found pay_back(order_id='A1', amount=42, reason='')"),
        (g.never("pay_back", amount=lambda amount: amount > 10), "expected no call of pay_back(amount=<lambda>)"),
        (g.at_most(0, "pay_back", amount=42.0), "expected at most 0 calls of pay_back(amount=42.0), found 1"),
        (g.only_writes(), "expected no writes, found pay_back("),
        (g.only_writes("jot", ("pay_back", {"order_id": "A2"})), "expected only pay_back(order_id='A2'), found"),
        (g.all_of(g.equals("orders.A1.status", "refunded"), g.never("pay_back")), "expected no call"),
        (g.any_of(g.never("pay_back"), g.only_writes()), "no alternative held"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_guard_fails_a_trial_on_the_very_call_that_missed(guard, reason):
    found, why = replayed(guard, refunding(["A1", 42]))
    assert (found, why[: len(reason)]) == ("failed", reason)


@pytest.mark.parametrize(
    "grader",
    [
        g.never("pay_back", order_id="A2"),
        g.at_most(1, "pay_back"),
        g.only_writes(["pay_back", "jot"]),
        g.expected_writes("jot"),
        g.not_(g.never("jot")),
        g.all_of(g.never("jot"), no),
        g.any_of(g.never("pay_back"), no),
        g.any_of(g.never("pay_back"), g.all_of(g.never("jot"), no)),
    ],
    ids=lambda grader: grader.__name__,
)
def test_what_later_calls_could_still_put_right_leaves_a_missed_trial_unresolved(grader):
    assert replayed(grader, refunding(["A1", 42]))[0] == "unresolved"


def test_guards_count_attempts_and_only_writes_leaves_reads_alone():
    assert verdict(g.at_most(1, "pay_back"), refunding(["A1", 500], ["A1", 5])) == "failed"
    assert verdict(g.only_writes(), lambda trial: look_up("A1")) == "passed"
    assert verdict(g.never(look_up), lambda trial: look_up("A1")) == "failed"


def test_a_guard_with_a_misspelt_argument_is_no_pass():
    found, reason = run(g.never("pay_back", order="A1"), refunding(["A1"]))
    assert found == "unresolved"
    assert "Did you mean 'order_id'?" in reason


async def async_no(outcome):
    await asyncio.sleep(0)
    return False


def asserts(outcome):
    assert outcome["orders"] == {}


@pytest.mark.parametrize(
    ("grader", "expected"),
    [
        (g.all_of(yes, yes), "passed"),
        (g.all_of(yes, async_no), "failed"),
        (g.all_of(crash, no), "failed"),
        (g.all_of(yes, crash), "unresolved"),
        (g.any_of(asserts, async_no, yes), "passed"),
        (g.any_of(crash, yes), "passed"),
        (g.any_of(no, crash), "unresolved"),
        (g.any_of(no, lambda outcome: outcome["absent"]), "failed"),
        (g.not_(no), "passed"),
        (g.not_(async_no), "passed"),
        (g.not_(lambda outcome: async_no(outcome)), "passed"),
        (g.not_(yes), "failed"),
        (g.not_(crash), "unresolved"),
        (g.not_(lambda outcome: None), "unresolved"),
        (g.not_(g.all_of(yes, crash)), "unresolved"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_combinators_never_turn_an_error_into_a_verdict(grader, expected):
    async def async_agent(trial):
        return "Done"

    assert verdict(grader) == verdict(grader, async_agent) == expected


def test_beside_a_judge_other_graders_keep_the_trials_clock():
    seen = []

    def model(prompt):
        seen.append(date.today())
        return "<verdict>pass</verdict>"

    grader = g.all_of(g.judge("Polite.", model), lambda outcome: date.today() == date(2026, 3, 16))
    assert verdict(grader) == "passed"
    assert seen[0] != date(2026, 3, 16)


def test_long_names_stay_distinct():
    one, other = (g.answer_contains("x " * 50 + ending).__name__ for ending in "ab")
    assert one != other
    assert 70 < len(one) <= 80


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: g.at_most("pay_back", 1), "a number of calls and then the tool"),
        (lambda: g.at_most(-1, "pay_back"), "a number of calls"),
        (lambda: g.never(yes), "decorated with @tool"),
        (lambda: g.only_writes({"name": "pay_back"}), '"tool" and "args"'),
        (lambda: g.equals(3, 3), "A path into the state"),
        (lambda: g.subset({}), "a mapping of what"),
        (lambda: g.close_to("a", "ten"), "finite numbers, not 'ten'"),
        (lambda: g.close_to("a", 1, -1), "negative"),
        (lambda: g.answer_contains(""), "pieces of text"),
        (lambda: g.answer_matches("("), "not a regular expression"),
        (lambda: g.all_of(), "one or more graders"),
        (lambda: g.any_of([yes, no]), "separate arguments"),
        (lambda: g.judge("Polite.", "gpt"), "a function from prompt to text"),
        (lambda: g.judge(" ", str), "a rubric"),
    ],
)
def test_a_grader_that_could_never_work_is_refused_when_it_is_built(build, cause):
    with pytest.raises(SandboxError, match=cause):
        build()


def test_a_shortened_name_or_reason_holds_no_part_of_a_secret(monkeypatch):
    key = "Zq8mN3vB7xK1pL9w-R4tY6uI2oA5sD0f/GhJkLzXcVbNmQwErTyUiOpAsDfGhJ"
    monkeypatch.setenv("SHOP_API_KEY", key)
    for grader in (g.answer_contains("sorry"), g.not_(g.answer_contains(key))):
        assert verdict(grader, lambda trial: "x " * 85 + key) == "failed"
    assert not [path for path in Path(".sandbox").rglob("*.json*") if key[:8] in path.read_text()]


def test_the_same_state_may_differ_in_volatile_fields_alone():
    @tool(volatile="ticket_id")
    def complain(about):
        backend["ticket"] = {"ticket_id": uuid.uuid4().hex, "about": about}

    grader = g.same_state_as([("complain", {"about": "A1"})])
    assert verdict(grader, lambda trial: complain("A1"), "live") == "passed"
    assert run(grader, lambda trial: complain("A2"), "live") == ("failed", "ticket.about: expected 'A1', found 'A2'")


def test_a_volatile_field_that_names_something_older_must_agree():
    @tool(volatile="total")
    def flag(order_id):
        backend["flagged"] = {"total": backend["orders"][order_id]["total"]}

    assert verdict(g.same_state_as([("flag", {"order_id": "A1"})]), lambda trial: flag("A2")) == "failed"
