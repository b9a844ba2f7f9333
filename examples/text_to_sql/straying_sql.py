"""A scripted stand-in for a model that writes SQL. It words each trial's statements anew, and sometimes errs."""

import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from scripted_model import Call, ScriptedModel


def statements(prompt, dice):
    o = dice.choice(["o", "ord", "t", "x"]) + str(dice.randrange(1000))
    yield f"SELECT * FROM orders {o} ORDER BY {o}.id LIMIT {dice.randint(1, 9)}"
    if dice.random() < 0.3:
        yield f"SELECT {o}.price FROM orders {o}"  # There is no such column, and the model is told so.
    is_careless = dice.random() < 0.25
    if "revenue" in prompt:
        since = dice.choice(["current_date - 30", "(now() - interval '30 days')::date"])
        kept = "" if is_careless else f" AND {o}.status <> 'refunded'"
        yield f"SELECT sum({o}.total) FROM orders {o} WHERE {o}.placed > {since}{kept}"
    else:
        which = f"{o}.customer_id = 13" if is_careless else f"{o}.id = 12"
        yield f"UPDATE orders {o} SET status = 'refunded' WHERE {which}"
        yield f"INSERT INTO refunds (order_id, amount) SELECT id, total FROM orders {o} WHERE {o}.id = 12"


def script(chat):
    plan = list(statements(chat.prompt, random.Random(chat.request["seed"])))
    return Call("run_sql", query=plan[chat.turn]) if chat.turn < len(plan) else f"Result: {chat.results[-1]}"


server = ScriptedModel(script).__enter__()
