"""Watch a live response go by: what adapters show it to, and the simplest observer, which bills a grader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from replaybox._integrations.http import answers
from replaybox._integrations.http.messages import Headers, Request, Response
from replaybox._integrations.llm.prices import BilledRequest, billed
from replaybox._integrations.llm.replies import read_reply

LARGEST_KEPT = 32 << 20
"""A live host may also serve downloads."""


class Observer(ABC):
    """Is shown a live response. Adapters call `begin`, `feed`, and then one of the methods that end it."""

    _head: Response | None = None
    _unframe: Callable[[bytes], bytes] = bytes

    @property
    def is_wanted_whole(self) -> bool:
        return False

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)
            raise
        except BaseException:
            self.abandon()
            raise

    def begin(self, status: int, headers: Headers, unframe: Callable[[bytes], bytes] = bytes) -> None:
        self._head, self._unframe = Response(status, "", headers, b""), unframe

    @abstractmethod
    def feed(self, chunk: bytes) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    def end_of_stream(self) -> None:
        self.finish()

    def fail(self, error: BaseException) -> None:
        self.finish()

    def abandon(self) -> None:
        self.finish()


class GraderExchange(Observer):
    """A request of a grader. Only its token counts are kept."""

    def __init__(self, request: Request, body: Any, bill: list[BilledRequest]) -> None:
        self._request, self._body, self._bill = request, body, bill
        self._received = bytearray()

    def feed(self, chunk: bytes) -> None:
        if len(self._received) < LARGEST_KEPT:
            self._received += chunk

    def finish(self) -> None:
        head, self._head = self._head, None
        if head and head.status < 300:
            head.body = self._unframe(bytes(self._received))
            self._bill += billed(self._request.address, self._body, read_reply(answers.describe_response(head)))
