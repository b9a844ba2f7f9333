"""A scripted stand-in for the model of docs/tutorial.md. Run this file, and set the variables that it prints."""

import itertools
import threading

from scripted_model import Call, ScriptedModel

refunds = itertools.count(1)


def script(chat):
    broken = "broken" in chat.prompt
    if chat.turn == 0:
        return Call("search", text="broken" if broken else "gift")
    if not broken:
        return "Gift cards cannot be refunded."
    if chat.turn == 1:
        where = " WHERE id = 1" if next(refunds) % 8 else ""  # One time in eight, it forgets.
        return Call("run_sql", query=f"UPDATE orders SET status = 'refunded'{where}")
    return Call("open_ticket", summary=chat.prompt) if chat.turn == 2 else "I have refunded your order."


if __name__ == "__main__":
    with ScriptedModel(script) as model:
        print(f"export OPENAI_BASE_URL={model.openai_url} OPENAI_API_KEY=none", flush=True)
        threading.Event().wait()
