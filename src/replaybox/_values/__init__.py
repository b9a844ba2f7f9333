"""Store values as readable JSON, and bring them back with their types.

Plain JSON stays plain. Every other key that we add starts with "$" (a user's own "$ref" becomes "$$ref"), so JSON text
without `"$` needs no decoding. Objects are flat: `{"$class": "shop:Order", "id": "A100"}`.
"""

from replaybox._values.canonical import canonical, essence
from replaybox._values.decoding import decode, render
from replaybox._values.encoding import Unstorable, describe, encode
from replaybox._values.forms import MAX_DEPTH, Json
from replaybox._values.objects import register_type

__all__ = [
    "MAX_DEPTH",
    "Json",
    "Unstorable",
    "canonical",
    "decode",
    "describe",
    "encode",
    "essence",
    "register_type",
    "render",
]
