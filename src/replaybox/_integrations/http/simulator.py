"""Let an endpoint's simulator take a request's fields and return a body, as a stub does."""

from difflib import get_close_matches
from urllib.parse import quote

from replaybox._cassette.rules import Query
from replaybox._errors import SandboxError
from replaybox._integrations.http.answers import from_stub
from replaybox._integrations.http.endpoints import fields_of
from replaybox._trial.simulation.simulator import Simulator
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_result import ToolResult

_SIMILARITY_OF_A_TYPO = 0.8


class HttpSimulator(Simulator):
    """It may name the request's parts, or the fields of its path, body or query. What is absent is None."""

    may_raise = False

    def arguments(self, given: Arguments) -> Arguments:
        known = fields_of(given)
        named = {name: known[name] for name in self._parameters.names if name in known}
        untaken = known.keys() - named.keys() - given.keys()
        for name in (name for name in self._parameters.required if name not in known):
            for meant in get_close_matches(name, untaken, 1, _SIMILARITY_OF_A_TYPO):
                raise SandboxError(f"it takes `{name}`, which the request does not have. Did you mean `{meant}`?")
        return super().arguments(dict.fromkeys(self._parameters.required) | given | named)

    def unshown(self, query: Query) -> Arguments:
        found: Arguments = {}
        for part, values in super().unshown(query).items():
            if part == "url":  # What the path's fields hold is looked at with them.
                for value in query.args.get("fields", {}).values():
                    values = "{}".join(values.rsplit(quote(str(value), safe=":@"), 1)) if str(value) else values
            if isinstance(values, dict):
                found |= {f"{part}.{name}": each for name, each in values.items() if name not in self._parameters.names}
            else:
                found[part] = values
        return found

    def answer(self, done: ToolResult) -> ToolResult:
        if done.error:
            return done
        answer = from_stub(done.result)
        # The model reads the body as text, so it is laid out as the server lays out its own.
        recorded = (each.data().get("result", {}) for each in self.examples)
        like: Arguments = next((each for each in recorded if "json" in each and "json" in answer), {})
        if not (isinstance(done.result, dict) and done.result.get("headers") is answer["headers"]):
            kinds = {name: value for name, value in like.get("headers", {}).items() if name.lower() == "content-type"}
            answer["headers"] = kinds or answer["headers"]
        return ToolResult({"layout": like["layout"], **answer} if "layout" in like else answer)
