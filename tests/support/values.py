"""Send a value through a real cassette."""

from replaybox import Sandbox, tool


def _record_then_replay(folder, body, use):
    calls = []

    @tool(read_only=True)
    def answer():
        calls.append(None)
        return body()

    for mode in ("record", "replay"):
        with Sandbox(folder / "c.jsonl", mode=mode):
            result = use(answer)
    assert len(calls) == 1
    return result


def replayed(folder, value):
    """What replay gives for a tool that returned the value."""
    return _record_then_replay(folder, lambda: value, lambda answer: answer())


def raised(folder, error):
    """What replay raises for a tool that raised the error."""

    def fail():
        raise error

    return _record_then_replay(folder, fail, caught)


def caught(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")
