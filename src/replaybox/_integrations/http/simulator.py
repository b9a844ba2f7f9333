"""Let an endpoint's simulator take a request's fields and return a body, as a stub does."""

from urllib.parse import quote

from replaybox._cassette.rules import Query
from replaybox._integrations.http.answers import from_stub
from replaybox._integrations.http.endpoints import fields_of
from replaybox._trial.simulation.simulator import Simulated, Simulator
from replaybox._trial.tool import Arguments
from replaybox._trial.tool_result import ToolResult


class HttpSimulator(Simulator):
    """It may name the request's parts, or the fields of its path, body or query. What is absent is None."""

    def arguments(self, given: Arguments) -> Arguments:
        known = fields_of(given)
        named = {name: known[name] for name in self._parameters.names if name in known}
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

    def is_refusal(self, done: Simulated) -> bool:
        """A server refuses with a status."""
        return False

    def answer(self, done: ToolResult) -> ToolResult:
        if done.error:
            return done
        answer = from_stub(done.result)
        # The model reads the body as text, so it is laid out as the server lays out its own.
        recorded = (each.data().get("result", {}) for each in self.examples)
        like: Arguments = next((each for each in recorded if "json" in each and "json" in answer), {})
        return ToolResult({"layout": like["layout"], **answer} if "layout" in like else answer)
