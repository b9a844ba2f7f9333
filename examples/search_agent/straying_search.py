"""A scripted stand-in for a model that searches. It picks other words in each trial, and trusts the first hit."""

import json
import random
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from scripted_model import Call, ScriptedModel


def script(chat):
    if chat.results and (hits := json.loads(chat.results[-1])):
        return hits[0]["body"]
    if chat.turn == 4:
        return "I could not find that."
    dice = random.Random(chat.request["seed"] + chat.turn)
    words = [word for word in chat.prompt.rstrip("?").split() if len(word) > 3]
    return Call("search", text=" or ".join(dice.sample(words, 2)), limit=dice.randint(1, 5))


server = ScriptedModel(script).__enter__()
