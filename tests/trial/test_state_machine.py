"""Random trials against a real backend: every answer is the backend's own or a miss, and so is every value it gets."""

import copy
import itertools
import random
import tempfile
import uuid
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from replaybox import CassetteMiss, Sandbox, tool

ACCOUNTS = ("a", "ab")
PLANS = ("basic", "gold", "plus")
accounts = st.sampled_from(ACCOUNTS)
steps = st.one_of(
    st.tuples(st.just("balance"), accounts),
    st.tuples(st.just("total")),
    st.tuples(
        st.just("deposit"), accounts, st.sampled_from([1, 2]), st.sampled_from(["for the rent", "a gift to you", "pay"])
    ),
    st.tuples(st.just("terms")),
    st.tuples(st.just("withdraw"), accounts),
    st.tuples(st.just("open_card"), accounts),
    st.tuples(st.just("block_card"), accounts),
    st.tuples(st.just("plans")),
    st.tuples(st.just("plan"), st.sampled_from(PLANS)),
    st.tuples(st.just("subscribe"), accounts, st.sampled_from(PLANS)),
    st.tuples(st.just("borrow"), accounts, st.sampled_from([1, 2])),
    st.tuples(st.just("repay"), accounts, st.sampled_from([1, 2])),
    st.tuples(st.just("audit")),
    st.tuples(st.just("email")),
    st.tuples(st.just("freeze"), accounts),
)


class Bank:
    """Cards have random ids. Plans and loans have small ones, from counters that `reset` leaves running."""

    def __init__(self):
        self.touched = 0
        self.down = False
        self.stale = []
        """The ids that it was sent and does not know."""
        self.shuffle = random.Random(1).shuffle
        self.plan_ids, self.loan_ids = itertools.count(1), itertools.count(1)
        self.reset()

    def reset(self):
        self.touched += 1
        self.accounts = {name: {"balance": 0, "memos": [], "cards": [], "loans": [], "plan": None} for name in ACCOUNTS}
        names = list(PLANS)
        self.shuffle(names)
        self.offers = [{"plan_id": next(self.plan_ids), "name": name, "fee": len(name) - 2} for name in names]
        self.polls_left = None

    def read(self):
        return copy.deepcopy(self.reach())

    def reach(self):
        self.touched += 1
        if self.down:
            self.down = False
            raise ConnectionError
        return self.accounts

    def find(self, rows, field, id):
        found = [row for row in rows if row[field] == id]
        self.stale += [] if found else [(field, id)]
        return found[0]

    def balance(self, account):
        return self.reach()[account]

    def total(self):
        return sum(each["balance"] for each in self.reach().values())

    def deposit(self, account, amount, memo):
        found = self.reach()[account]
        found["balance"] += amount
        found["memos"].append(memo)
        return {"balance": found["balance"], "text": f"Received: {memo}", "characters": len(memo)}

    def terms(self):
        self.reach()
        return "Deposits for the rent are free, and we pay interest."

    def withdraw(self, account):
        found = self.reach()[account]
        if found["balance"] < 2:
            raise ValueError(f"only {found['balance']} left")
        found["balance"] -= 2

    def open_card(self, account):
        self.reach()[account]["cards"].append(card := {"card_id": uuid.uuid4().hex, "blocked": False})
        return card

    def block_card(self, account, card_id):
        card = self.find(self.reach()[account]["cards"], "card_id", card_id)
        card["blocked"] = True
        return card

    def plans(self):
        self.reach()
        self.shuffle(self.offers)
        return self.offers

    def plan(self, name):
        self.reach()
        return self.find(self.offers, "name", name)

    def subscribe(self, account, plan):
        found = self.reach()[account]
        found["plan"] = self.find(self.offers, "plan_id", plan)["name"]
        return found["plan"]

    def borrow(self, account, amount):
        self.reach()[account]["loans"].append(loan := {"loan_id": next(self.loan_ids), "owed": amount})
        return loan

    def repay(self, account, loan_id, amount):
        loan = self.find(self.reach()[account]["loans"], "loan_id", loan_id)
        loan["owed"] -= amount
        return loan

    def start_audit(self):
        self.reach()
        self.polls_left = 2

    def audit_status(self):
        self.reach()
        self.polls_left -= 1
        return "running" if self.polls_left >= 0 else "done"

    def email(self):
        return "sent"

    def freeze(self, account):
        self.reach()[account]["balance"] = -100
        return "frozen"


def sandboxed(bank, scoped):
    def scope(path):
        return {"scope": path} if scoped else {}

    own, plain_amount = scope("accounts/{account}"), {"ids": {"amount": None}}
    return {
        "balance": tool(bank.balance, read_only=True, **own),
        "total": tool(bank.total, read_only=True, **scope("accounts")),
        "deposit": tool(bank.deposit, ignore="memo", **plain_amount, **own),
        "terms": tool(bank.terms, read_only=True),
        "withdraw": tool(bank.withdraw, **own),
        "open_card": tool(bank.open_card, volatile="card_id", **own),
        "block_card": tool(bank.block_card, **own),
        "plans": tool(bank.plans, read_only=True, volatile="plan_id", unordered="result", **scope("plans")),
        "plan": tool(bank.plan, read_only=True, volatile="plan_id", **scope("plans")),
        "subscribe": tool(bank.subscribe, ids={"plan": "plan_id"}, **own),
        "borrow": tool(bank.borrow, volatile="loan_id", **plain_amount, **own),
        "repay": tool(bank.repay, **plain_amount, **own),
        "start_audit": tool(bank.start_audit, **scope("audit")),
        "audit_status": tool(bank.audit_status, read_only=True, **scope("audit")),
        "email": tool(bank.email, stub="sent", scope=()),
        "freeze": tool(bank.freeze, stub="frozen", scope="accounts/{account}"),
    }


def play(plan, call, answers, ids):
    """Follow a plan, noting each answer with its ids replaced by the order in which this trial met them."""
    latest = {}

    def ask(name, *args):
        try:
            answer = call(name)(*args)
        except ValueError as error:
            answer = repr(error)
        answers.append(numbered(sorted(answer, key=lambda row: row["name"]) if name == "plans" else answer, ids))
        return answer

    for name, *args in plan:
        if name == "audit":
            ask("start_audit")
            while call("audit_status")() != "done":  # How long it runs is not part of the state.
                pass
            ask("audit_status")
        elif name == "subscribe":
            ask(name, args[0], next(row["plan_id"] for row in ask("plans") if row["name"] == args[1]))
        elif name == "open_card":
            latest["block_card", args[0]] = ask(name, *args)["card_id"]
        elif name == "borrow":
            latest["repay", args[0]] = ask(name, *args)["loan_id"]
        elif name not in ("block_card", "repay"):
            ask(name, *args)
        elif (name, args[0]) in latest:
            ask(name, args[0], latest[name, args[0]], *args[1:])


def numbered(value, ids):
    """Two trials give equal results only if each thing has one id in them, and no two things share one."""
    if isinstance(value, list):
        return [numbered(each, ids) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: ids.setdefault((name, each), len(ids)) if name.endswith("_id") else numbered(each, ids)
        for name, each in value.items()
    }


class Trials(RuleBasedStateMachine):
    @initialize(scoped=st.booleans(), takes_snapshots=st.booleans())
    def start(self, scoped, takes_snapshots):
        self.folder = tempfile.TemporaryDirectory()
        self.cassette = Path(self.folder.name, "bank.jsonl")
        self.bank = Bank()
        self.snapshot = self.bank.read if takes_snapshots else None
        self.tools = sandboxed(self.bank, scoped)
        self.recorded = []
        self.trial([], "record")

    def teardown(self):
        self.folder.cleanup()

    def trial(self, plan, mode):
        """Why the trial was not fully served, if it was not. Either way, all that it was told and sent is true."""
        answers, ids, state, refusal = [], {}, None, None
        options = {"setup": self.bank.reset, "snapshot": self.snapshot, "isolated": True, "max_calls": 60}
        try:
            with Sandbox(self.cassette, mode=mode, **options) as box:
                play(plan, self.tools.get, answers, ids)
            state = dict(box.outcome)
        except CassetteMiss as stop:
            assert stop.cause != "drift", str(stop)
            refusal = str(stop)

        truth, true_answers, true_ids = Bank(), [], {}
        play(plan, lambda name: getattr(truth, name), true_answers, true_ids)
        assert self.bank.stale == []
        assert answers == true_answers[: len(answers)]
        assert not state or numbered(state, ids) == numbered(truth.accounts, true_ids)
        return refusal

    @rule(plan=st.lists(steps, max_size=7))
    def record(self, plan):
        if refusal := self.trial(plan, "record"):
            assert any(name == "freeze" for name, *_ in plan), refusal
        else:
            self.recorded.append(plan)

    @rule(plan=st.lists(steps, min_size=1, max_size=4))
    def record_through_an_outage(self, plan):
        calls = itertools.count(len(plan), -1)
        reach = self.bank.reach

        def unreliable():
            self.bank.down = next(calls) == 0
            return reach()

        self.bank.reach = unreliable
        self.trial(plan, "record")
        del self.bank.reach

    @rule(plan=st.lists(steps, max_size=5))
    def replay_anything(self, plan):
        self.replay(plan)

    @rule(data=st.data())
    def replay_a_recorded_trial_reordered(self, data):
        if self.recorded:
            self.replay(data.draw(st.permutations(data.draw(st.sampled_from(self.recorded)))))

    @rule(memo=st.sampled_from(["pay", "for the rent", "in quite other words"]))
    def replay_the_latest_trial_reworded(self, memo):
        for plan in self.recorded[-1:]:
            self.replay([(*step[:3], memo) if step[0] == "deposit" else step for step in plan])

    @rule()
    def add_scopes(self):
        self.tools = sandboxed(self.bank, scoped=True)
        self.recorded = []

    @invariant()
    def the_latest_recorded_trial_replays(self):
        assert not any(map(self.replay, self.recorded[-1:]))

    def replay(self, plan):
        touched = self.bank.touched
        refusal = self.trial(plan, "replay")
        assert self.bank.touched == touched
        return refusal


TestTrials = Trials.TestCase
TestTrials.settings = settings(settings.get_profile("seeded"), max_examples=40, stateful_step_count=12)
