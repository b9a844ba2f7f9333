"""Random trials against a real backend: every answer is the backend's own, or a miss."""

import copy
import tempfile
import uuid
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from replaybox import CassetteMiss, Sandbox, tool

ACCOUNTS = ("a", "ab")
accounts = st.sampled_from(ACCOUNTS)
steps = st.one_of(
    st.tuples(st.just("balance"), accounts),
    st.tuples(st.just("total")),
    st.tuples(
        st.just("deposit"), accounts, st.sampled_from([1, 2]), st.sampled_from(["for the rent", "a gift to you"])
    ),
    st.tuples(st.just("withdraw"), accounts),
    st.tuples(st.just("open_card"), accounts),
    st.tuples(st.just("block_card"), accounts),
    st.tuples(st.just("audit")),
    st.tuples(st.just("email")),
    st.tuples(st.just("freeze"), accounts),
)


class Bank:
    def __init__(self):
        self.touched = 0
        self.down = False
        self.reset()

    def reset(self):
        self.touched += 1
        self.accounts = {name: {"balance": 0, "memos": [], "cards": []} for name in ACCOUNTS}
        self.polls_left = None

    def read(self):
        return copy.deepcopy(self.reach())

    def reach(self):
        self.touched += 1
        if self.down:
            self.down = False
            raise ConnectionError
        return self.accounts

    def balance(self, account):
        return self.reach()[account]

    def total(self):
        return sum(each["balance"] for each in self.reach().values())

    def deposit(self, account, amount, memo):
        found = self.reach()[account]
        found["balance"] += amount
        found["memos"].append(memo)
        return {"balance": found["balance"], "text": f"Received: {memo}"}

    def withdraw(self, account):
        found = self.reach()[account]
        if found["balance"] < 2:
            raise ValueError(f"only {found['balance']} left")
        found["balance"] -= 2

    def open_card(self, account):
        self.reach()[account]["cards"].append(card := {"card_id": uuid.uuid4().hex, "blocked": False})
        return card

    def block_card(self, account, card_id):
        [card] = [each for each in self.reach()[account]["cards"] if each["card_id"] == card_id]
        card["blocked"] = True
        return card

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
    own = {"scope": "accounts/{account}"} if scoped else {}
    audit = {"scope": "audit"} if scoped else {}
    return {
        "balance": tool(bank.balance, read_only=True, **own),
        "total": tool(bank.total, read_only=True, **({"scope": "accounts"} if scoped else {})),
        "deposit": tool(bank.deposit, ignore="memo", **own),
        "withdraw": tool(bank.withdraw, **own),
        "open_card": tool(bank.open_card, volatile="card_id", **own),
        "block_card": tool(bank.block_card, **own),
        "start_audit": tool(bank.start_audit, **audit),
        "audit_status": tool(bank.audit_status, read_only=True, **audit),
        "email": tool(bank.email, stub="sent", scope=()),
        "freeze": tool(bank.freeze, stub="frozen", scope="accounts/{account}"),
    }


def play(plan, call, answers, cards):
    """Follow a plan, noting each answer with card ids replaced by the order in which this trial met them."""
    latest = {}

    def ask(name, *args):
        try:
            answer = call(name)(*args)
        except ValueError as error:
            answer = repr(error)
        if name == "open_card":
            cards.append(answer["card_id"])
            latest[args[0]] = answer["card_id"]
        answers.append(numbered(answer, cards))
        return answer

    for name, *args in plan:
        if name == "audit":
            ask("start_audit")
            while call("audit_status")() != "done":  # How long it runs is not part of the state.
                pass
            ask("audit_status")
        elif name != "block_card":
            ask(name, *args)
        elif args[0] in latest:
            ask(name, args[0], latest[args[0]])


def numbered(value, cards):
    text = repr(value)
    for number, card in enumerate(cards):
        text = text.replace(card, f"card {number}")
    return text


class Trials(RuleBasedStateMachine):
    @initialize(scoped=st.booleans())
    def start(self, scoped):
        self.folder = tempfile.TemporaryDirectory()
        self.cassette = Path(self.folder.name, "bank.jsonl")
        self.bank = Bank()
        self.tools = sandboxed(self.bank, scoped)
        self.recorded = []
        self.trial([], "record")

    def teardown(self):
        self.folder.cleanup()

    def trial(self, plan, mode):
        """Whether the trial was fully served. Either way, all that it was told is true."""
        answers, cards, state = [], [], None
        options = {"setup": self.bank.reset, "snapshot": self.bank.read, "isolated": True, "max_calls": 60}
        try:
            with Sandbox(self.cassette, mode=mode, **options) as box:
                play(plan, self.tools.get, answers, cards)
            state = dict(box.outcome)
        except CassetteMiss as stop:
            assert stop.cause != "drift", str(stop)

        truth, true_answers, true_cards = Bank(), [], []
        play(plan, lambda name: getattr(truth, name), true_answers, true_cards)
        assert answers == true_answers[: len(answers)]
        assert state is None or numbered(state, cards) == numbered(truth.accounts, true_cards)
        return state is not None

    @rule(plan=st.lists(steps, max_size=7))
    def record(self, plan):
        if self.trial(plan, "record"):
            self.recorded.append(plan)
        else:
            assert any(name == "freeze" for name, *_ in plan)

    @rule(plan=st.lists(steps, min_size=1, max_size=4))
    def record_through_an_outage(self, plan):
        calls = iter(range(len(plan), -99, -1))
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

    @rule()
    def add_scopes(self):
        self.tools = sandboxed(self.bank, scoped=True)
        self.recorded = []

    @invariant()
    def the_latest_recorded_trial_replays(self):
        assert all(map(self.replay, self.recorded[-1:]))

    def replay(self, plan):
        touched = self.bank.touched
        served = self.trial(plan, "replay")
        assert self.bank.touched == touched
        return served


TestTrials = Trials.TestCase
TestTrials.settings = settings(settings.get_profile("seeded"), max_examples=40, stateful_step_count=12)
