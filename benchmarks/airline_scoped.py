"""The airline suite with scopes, a stubbed hand-off and no snapshot. `airline.py` runs it.

TAU_SUITE is the folder of the plain suite. TAU_GUARD lists recorded trials: the writes of those that passed become
the task's `only_writes` guard. The scopes are model-labelled, from what each tool of the benchmark reads and changes.
"""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

from replaybox import Suite, Task, graders, tool

plain = SimpleNamespace(**runpy.run_path(str(Path(os.environ["TAU_SUITE"], "suite.py"))))
GUARDED_BY = [int(number) for number in os.environ.get("TAU_GUARD", "").split(",") if number]
HAND_OFF = "transfer_to_human_agents"
RESERVATION = "reservations/{reservation_id}"
SCOPES = {
    "get_user_details": "users/{user_id}",
    "get_reservation_details": RESERVATION,
    "search_direct_flight": "flights",
    "search_onestop_flight": "flights",
    "list_all_airports": (),
    "book_reservation": ("reservations", "users/{user_id}"),
    "cancel_reservation": RESERVATION,
    "update_reservation_flights": (RESERVATION, "users"),
    "update_reservation_baggages": (RESERVATION, "users"),
    "update_reservation_passengers": RESERVATION,
    "send_certificate": "users/{user_id}",
}

for name, scope in SCOPES.items():
    plain.tools[name] = tool(plain.tools[name], name=name, read_only=name in plain.READS, ignore="summary", scope=scope)
plain.tools[HAND_OFF] = tool(plain.tools[HAND_OFF], name=HAND_OFF, stub="Transfer successful", scope=())


def published_reward(outcome):
    return plain.trials[outcome.task.id][outcome.output]["reward"] == 1


def guards(task):
    passed = [plain.trials[task][number] for number in GUARDED_BY if plain.trials[task][number]["reward"] == 1]
    if not passed:
        return []
    calls = [call for trial in passed for call in trial["calls"] if call["tool"] not in (*plain.READS, HAND_OFF)]
    guard = graders.only_writes(HAND_OFF, *((call["tool"], call["args"]) for call in calls))

    def audited(outcome):
        verdict = guard(outcome)
        if not verdict[0] and plain.trials[task][int(outcome.transcript[0].text)]["reward"] == 1:
            plain.log("guard-failed-a-pass")
        return verdict

    audited.guard = True
    return [audited]


def agent(trial):
    trial.note(plain.PLAY[trial.index % len(plain.PLAY)])
    return plain.agent(trial)


suite = Suite(
    "tau-airline-scoped",
    agent,
    [Task(task, "", [published_reward, *guards(task)], kind="capability") for task in plain.trials],
    setup=plain.backend.reset,
)
