"""Random trials that mix recorded, simulated and confirmed calls: every answer and final state is the backend's own."""

import copy
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support.upkeep_suites import Upkeep

from replaybox import tool

ACCOUNTS = ("a", "ab", "c")
accounts = st.sampled_from(ACCOUNTS)
steps = st.one_of(
    st.tuples(st.just("balance"), accounts),
    st.tuples(st.just("total")),
    st.tuples(st.just("deposit"), accounts, st.sampled_from([1, 2]), st.sampled_from(["for the rent", "a gift"])),
    st.tuples(st.just("withdraw"), accounts),
    st.tuples(st.just("transfer"), accounts, accounts),
    st.tuples(st.just("open_card"), accounts),
    st.tuples(st.just("block_card"), accounts),
)
plans = st.lists(steps, min_size=1, max_size=6)


def opening_state():
    return {name: {"balance": 1, "memos": [], "cards": []} for name in ACCOUNTS}


def balance(state, account):
    return state[account]


def total(state):
    return sum(each["balance"] for each in state.values())


def deposit(state, account, amount, memo):
    state[account]["balance"] += amount
    state[account]["memos"].append(memo)
    return {"balance": state[account]["balance"], "text": f"Received: {memo}"}


def withdraw(state, account):
    if state[account]["balance"] < 1:
        raise ValueError("nothing left")
    state[account]["balance"] -= 1


def transfer(state, source, target):
    state[source]["balance"] -= 1
    state[target]["balance"] += 1
    return state[target]["balance"]


def open_card(state, account):
    state[account]["cards"].append(card := {"card_id": uuid.uuid4().hex, "blocked": False})
    return card


def block_card(state, account, card_id):
    [card] = [each for each in state[account]["cards"] if each["card_id"] == card_id]
    card["blocked"] = True
    return card


OWN = {"scope": "accounts/{account}"}
OPTIONS = {
    balance: {"read_only": True, **OWN},
    total: {"read_only": True, "scope": "accounts"},
    deposit: {"ignore": "memo", **OWN},
    withdraw: OWN,
    transfer: {"scope": ["accounts/{source}", "accounts/{target}"]},
    open_card: {"volatile": "card_id", **OWN},
    block_card: OWN,
}
PARAMETERS = {each.__name__: each.__code__.co_varnames[1 : each.__code__.co_argcount] for each in OPTIONS}
ONE_OF_EACH = [("total",), ("deposit", "a", 1, "pay day"), ("transfer", "a", "c"), ("withdraw", "ab")]
ONE_OF_EACH += [("withdraw", "ab"), ("open_card", "c"), ("block_card", "c"), ("balance", "c")]


def play(plan, call, answers):
    cards = {}
    for name, *values in plan:
        if name == "block_card" and values[0] not in cards:
            continue
        values += [cards[values[0]]] if name == "block_card" else []
        try:
            answer = copy.deepcopy(call(name, dict(zip(PARAMETERS[name], values, strict=True))))
        except ValueError as error:
            answer = repr(error)
        if name == "open_card":
            cards[values[0]] = answer["card_id"]
        answers.append(answer)


def numbered(value, ids):
    """Two trials give equal results only if each card has one id in them, and no two cards share one."""
    if isinstance(value, list):
        return [numbered(each, ids) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: ids.setdefault(each, len(ids)) if key == "card_id" else numbered(each, ids) for key, each in value.items()
    }


class Trials(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.patches = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        self.patches.chdir(self.folder.name)
        Path("pyproject.toml").touch()
        self.upkeep = Upkeep(SimpleNamespace(root=Path(self.folder.name)), self.patches)
        self.state, self.touched, self.decided = {}, 0, None
        self.upkeep.define(setup=lambda task: self.state.update(opening_state()), snapshot=lambda task: self.state)

    def teardown(self):
        self.patches.undo()
        self.folder.cleanup()

    @initialize(without_simulator=st.sets(st.sampled_from(list(PARAMETERS)), max_size=2))
    def start(self, without_simulator):
        def real(function):
            def call(**arguments):
                self.touched += 1
                return copy.deepcopy(function(self.state, **arguments))

            return call

        self.is_all_simulated = not without_simulator
        self.tools = {}
        for function, options in OPTIONS.items():
            name = function.__name__
            simulate = None if name in without_simulator else function
            self.tools[name] = tool(real(function), name=name, simulate=simulate, **options)
        self.trial(ONE_OF_EACH, "record")

    def trial(self, plan, mode, **options):
        """Whatever the trial was told is true, whether or not it was decided."""
        truth, true_answers, answers, states = opening_state(), [], [], []
        play(plan, lambda name, arguments: globals()[name](truth, **arguments), true_answers)

        def path():
            answers.clear()
            play(plan, lambda name, arguments: self.tools[name](**arguments), answers)

        self.upkeep.grade_with(lambda outcome: states.append(dict(outcome)) or True)
        self.decided = None
        result = self.upkeep.play(mode, path, **options)
        if result.unresolved and result.mode == "replay" and options.get("simulators", True) and len(plan) % 2:
            assert numbered(answers, {}) == numbered(true_answers[: len(answers)], {})
            result = self.upkeep.suite.run("record", resume=result.run)
            assert result.passed, result.tasks[0].reason
        assert not result.failed, result.tasks[0].reason
        assert numbered([*answers, *states], {}) == numbered(
            [*true_answers[: len(answers)], *[truth] * len(states)], {}
        )
        return result

    @rule(plan=plans)
    def record(self, plan):
        result = self.trial(plan, "record")
        assert (result.passed, result.simulated) == (1, 0)

    @rule(plan=plans)
    def replay(self, plan):
        touched = self.touched
        result = self.trial(plan, "replay")
        if result.passed:
            self.decided = plan, result.run
        if self.is_all_simulated:
            assert (result.passed, self.touched) == (1, touched)

    @precondition(lambda self: self.decided)
    @rule()
    def confirm(self):
        plan, run = self.decided
        self.upkeep.confirm(run, code=0)
        self.trial(plan, "replay", simulators=False)

    @invariant()
    def right_simulators_pass_the_check(self):
        self.upkeep.command("check", code=0)


TestTrials = Trials.TestCase
TestTrials.settings = settings(settings.get_profile("seeded"), max_examples=8, stateful_step_count=10)
