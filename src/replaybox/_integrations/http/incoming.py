"""Read the body of a live response: whole, or in the background for as long as its server keeps sending."""

import re
import socket
import threading
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing, closing, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any
lazy import asyncio

from replaybox._integrations.http.messages import Response, header, without
from replaybox._isolation.stopwatch import now
from replaybox._isolation.waiting import Signal, Waiter

_MOST_READ_AHEAD = 16 << 20
_TICK = 0.05
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_PACKED = re.compile(r"(x-)?gzip|deflate", re.IGNORECASE)


@dataclass(slots=True)
class Incoming:
    """A response whose head has arrived. Closing `chunks` gives its connection back."""

    head: Response
    chunks: Generator[bytes] | AsyncGenerator[bytes]
    detach: Callable[[], Any] = lambda: None
    """Takes the connection from a client that is about to move on. Returns its socket, if reading that blocks."""

    async def whole(self, on_chunk: Callable[[], None] = lambda: None) -> Response:
        body: list[bytes] = []
        if isinstance(self.chunks, Generator):
            with closing(self.chunks) as chunks:
                for chunk in chunks:
                    body.append(chunk)
                    on_chunk()
        else:
            async with aclosing(self.chunks) as awaited:
                async for chunk in awaited:
                    body.append(chunk)
                    on_chunk()
        self.head.body = b"".join(body)
        return self.head


class Feed:
    """A body that is read in a thread or a task, so that one can wait for it with a limit, and leave it unfinished."""

    def __init__(self, incoming: Incoming) -> None:
        self.received = bytearray()
        """What has arrived and has not been taken."""
        self.has_ended = False
        self.is_closed = False
        self.error: Exception | None = None
        self._incoming = incoming
        self._unpack: Callable[[bytes], bytes] = bytes
        self._lock = threading.Lock()
        self._news = Signal()
        self._socket = incoming.detach()
        self._task: asyncio.Task[None] | None = None
        if isinstance(incoming.chunks, Generator):
            threading.Thread(target=copy_context().run, args=(self._read, incoming.chunks), daemon=True).start()
        else:
            self._task = asyncio.create_task(self._read_async(incoming.chunks))

    def whole(self) -> Response:
        """Once it has ended."""
        if self.error:
            raise self.error
        return replace(self._incoming.head, body=bytes(self.received))

    def head_for_parts(self) -> Response:
        """The head, for a body that is from now on taken in parts. They are unpacked, so that redaction can work."""
        head = self._incoming.head
        if not _PACKED.fullmatch(header(head.headers, "content-encoding")):
            return head
        with self._lock:
            self._unpack = zlib.decompressobj(_ZLIB_OR_GZIP).decompress
            self.received = bytearray(self._unpack(bytes(self.received)))
        return replace(head, headers=without(head.headers, "content-encoding", "content-length"))

    async def until(
        self, is_ready: Callable[[], object], seconds: float, wait: Waiter, check: Callable[[], None]
    ) -> None:
        """Wait until something is ready, the body has ended, or the time is up."""
        end = now() + seconds
        while True:
            with self._lock:
                if self.has_ended or is_ready() or now() >= end:
                    return
                news = self._news
            await wait.until(news, min(_TICK, end - now()))
            check()

    def take(self, size_of: Callable[[bytearray], int]) -> bytes:
        with self._lock:
            part = bytes(self.received[: size_of(self.received)])
            del self.received[: len(part)]
        return part

    def close(self) -> None:
        was_open, self.is_closed = not (self.is_closed or self.has_ended), True
        with suppress(OSError, RuntimeError):  # The connection, or the loop, has ended by itself.
            if was_open and self._task:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            elif was_open and isinstance(self._socket, socket.socket):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # This wakes the thread that is reading it.

    def _read(self, chunks: Generator[bytes]) -> None:
        error = None
        try:
            with closing(chunks):
                for chunk in chunks:
                    self._add(chunk)
                    while self._is_full:
                        time.sleep(_TICK)
                    if self.is_closed:
                        break
        except Exception as failure:
            error = failure
        self._add(None, error)

    async def _read_async(self, chunks: AsyncGenerator[bytes]) -> None:
        error: Exception | None = ConnectionAbortedError("the event loop that was reading the response has ended")
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    self._add(chunk)
                    while self._is_full:
                        await asyncio.sleep(_TICK)
            error = None
        except Exception as failure:
            error = failure
        finally:
            self._add(None, error)

    @property
    def _is_full(self) -> bool:
        return len(self.received) > _MOST_READ_AHEAD and not self.is_closed

    def _add(self, chunk: bytes | None, error: Exception | None = None) -> None:
        """None ends the body."""
        with self._lock:
            if chunk is None:
                self.error, self.has_ended = error, True
            else:
                self.received += self._unpack(chunk)
            news, self._news = self._news, Signal()
        news.set_result(None)
