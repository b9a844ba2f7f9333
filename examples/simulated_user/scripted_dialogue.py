"""Scripted stand-ins for the support agent's model and the customer's, so that the example needs no API key."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from scripted_model import Call, ScriptedModel


def customer(chat):
    if chat.turn == 0:
        return ("Please cancel K7.", "I cannot make my trip.")[chat.request["seed"] % 2]
    if "Which booking" in chat.prompt:
        return "It is K7."
    if "Go ahead?" in chat.prompt:
        return "Yes, please." if "costs 0" in chat.prompt else "No, I will keep it."
    return "DONE"


def support(chat):
    answered = chat.messages[-1].role == "tool"
    if "K7" in chat.prompt:
        if not answered:
            return Call("get_booking", code="K7")
        return f"Cancelling costs {json.loads(chat.results[-1])['fee']}. Go ahead?"
    if chat.prompt.startswith("Yes"):
        return "It is cancelled." if answered else Call("cancel_booking", code="K7")
    return "Your booking stands." if chat.results else "Which booking is it?"


# Serves until the process ends.
server = ScriptedModel(lambda chat: (customer if chat.request["model"] == "customer" else support)(chat)).__enter__()
