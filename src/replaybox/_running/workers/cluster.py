"""Run trials on a Dask cluster.

Each Dask thread drives a worker process of its own. So a hung trial can be killed there too, and a long-lived cluster
never holds on to an earlier run's modules or time zone. Dask runs a task again when its worker is lost; the scheduler
keeps each trial's latest checkpoint, so that it continues rather than starts afresh.
"""

import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import distributed

from replaybox._errors import SandboxError
from replaybox._integrations.llm.limiter import Limiter
from replaybox._isolation.stopwatch import now
from replaybox._running.attempt import Job
from replaybox._running.pool import Deliver, Executor
from replaybox._running.task_contexts import TaskContexts
from replaybox._running.workers.messages import Done
from replaybox._running.workers.processes import NO_SETUP, Dismissed, Worker, dismiss_all, lost
from replaybox._running.workers.project_archive import ProjectArchive, pack

dask: Any = distributed
"""`distributed` without type checks, because much of its interface has no annotations."""

_SECONDS_TO_CONNECT = 10
_SECONDS_WITHOUT_WORKERS = 300
_LEFT_OUT = (
    "On a Dask worker: {}\n\nWorkers need the suite's packages and environment variables. Hidden files, secrets and "
    "what git ignores are not sent to them."
)

_job_numbers = count()
"""A run may submit its jobs in several rounds, and Dask would take a number that came again for the same job."""
_limiters: dict[str, Limiter] = {}
"""Each run's limiter. It is kept in the scheduler's process, which all workers share."""


class _RunPlugin(distributed.WorkerPlugin):
    """Brings the project to every Dask worker, also to one that joins later, and keeps that one's processes."""

    def __init__(self, name: str, archive: ProjectArchive, per_minute: float | None) -> None:
        self.name = name
        self._archive = archive
        self._per_minute = per_minute

    def setup(self, worker: Any) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="replaybox-", dir=worker.local_directory)).resolve()
        self.briefing = self._archive.unpack(self._folder)
        self._workers: dict[int, Worker] = {}
        self._is_over = False
        self._mutex = threading.Lock()

    def teardown(self, worker: Any) -> None:
        with self._mutex:
            self._is_over = True
        dismiss_all(self._workers.values())
        shutil.rmtree(self._folder, ignore_errors=True)

    def worker(self) -> Worker:
        with self._mutex:
            if self._is_over:
                raise Dismissed
            return self._workers.setdefault(threading.get_ident(), Worker(self.briefing, self._take_turn))

    def _take_turn(self) -> float:
        delay: float = dask.get_client().run_on_scheduler(_take_turn, self.name, self._per_minute)
        return delay


def _take_turn(run: str, per_minute: float) -> float:
    return _limiters.setdefault(run, Limiter(per_minute)).delay()


def _forget(run: str, dask_scheduler: Any) -> None:
    _limiters.pop(run, None)
    dask_scheduler.task_metadata.pop(run, None)


def _play(run: str, key: str, job: dict[str, Any]) -> Done | SandboxError:
    """The Dask task. Its job is a dict because Dask looks inside tuples for tasks of its own."""
    client, plugin, given = dask.get_client(), dask.get_worker().plugins[run], Job(**job)
    if kept := client.get_metadata([run, key], None):
        line, verdict = kept
        if verdict:
            return Done(line, verdict)
        given = given._replace(earlier=line)
        if not plugin.briefing.may_repeat:
            return lost(given, NO_SETUP)
    try:
        done: Done = plugin.worker().play(given, lambda line: client.set_metadata([run, key], [line, None]))
    except Dismissed:
        raise distributed.Reschedule from None
    except SandboxError as error:
        return error
    client.set_metadata([run, key], [done.line, done.verdict])
    return done


@contextmanager
def connected(address: str, contexts: TaskContexts, tasks: list[str], concurrency: int | None) -> Iterator[Executor]:
    """With no `concurrency`, every thread of the cluster is kept busy."""
    limiter = contexts.settings.model_limiter
    plugin = _RunPlugin(f"replaybox-{uuid.uuid4().hex}", pack(contexts, tasks), limiter and limiter.per_minute)
    try:
        dask.comm.get_address_host_port(address)  # A client that fails on a malformed one hangs when it is collected.
        client = dask.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SandboxError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Pass the address that `dask scheduler` prints, "
            "such as tcp://127.0.0.1:8786."
        ) from None
    try:
        yield partial(_run, client, plugin, concurrency)
    except OSError as error:
        raise _cluster_failed(error) from None
    finally:
        with suppress(OSError):
            client.close(timeout=_SECONDS_TO_CONNECT)


def _run(client: Any, plugin: _RunPlugin, concurrency: int | None, jobs: Iterable[Job], deliver: Deliver) -> None:
    run = plugin.name
    submissions = _Submissions(client, run, jobs)
    try:
        try:
            client.register_plugin(plugin)
        except Exception as error:
            raise _cluster_failed(error) from None
        for done in submissions.results(concurrency):
            deliver(done.line, done.verdict)
    finally:
        if client.status == "running":
            with suppress(Exception):  # Whatever went wrong before this says more.
                client.cancel(list(submissions.jobs))
                client.unregister_worker_plugin(run)
                client.run_on_scheduler(_forget, run)


class _Submissions:
    """The trials that the cluster has been given. Only a few at a time, so that memory does not grow with the run."""

    def __init__(self, client: Any, run: str, jobs: Iterable[Job]) -> None:
        self.jobs: dict[Any, Job] = {}
        self._client = client
        self._run = run
        self._waiting = zip(_job_numbers, jobs, strict=False)
        self._finished: SimpleQueue[Any] = SimpleQueue()
        self._threads = 0
        self._counted_at = -float("inf")
        self._had_workers_at = now()

    def results(self, concurrency: int | None) -> Iterator[Done]:
        while True:
            self._count_threads()
            room = (concurrency or 2 * self._threads + 2) - len(self.jobs)
            for number, job in islice(self._waiting, max(room, 0)):
                future = self._client.submit(_play, self._run, str(number), job._asdict(), key=f"{self._run}-{number}")
                self.jobs[future] = job
                future.add_done_callback(self._finished.put)
            if not self.jobs:
                return
            with suppress(Empty):
                yield self._result(self._finished.get(timeout=1))

    def _result(self, future: Any) -> Done:
        job, where = self.jobs[future], [self._run, future.key.rpartition("-")[2]]
        try:
            done: Done | SandboxError = future.result()
        except distributed.KilledWorker:
            line, verdict = self._client.get_metadata(where, None) or (job.earlier, None)
            done = Done(line, verdict) if line and verdict else lost(job._replace(earlier=line), "again and again")
        except Exception as error:
            raise _cluster_failed(error) from None
        if isinstance(done, SandboxError):
            raise SandboxError(_LEFT_OUT.format(done))
        del self.jobs[future]
        future.release()
        self._client.set_metadata(where, None)
        return done

    def _count_threads(self) -> None:
        if now() - self._counted_at < 1:
            return
        if self._client.status != "running":
            raise _cluster_failed("its scheduler is gone")
        self._threads, self._counted_at = sum(self._client.nthreads().values()), now()
        if self._threads:
            self._had_workers_at = now()
        elif now() - self._had_workers_at > _SECONDS_WITHOUT_WORKERS:
            raise _cluster_failed(f"it has had no workers for {_SECONDS_WITHOUT_WORKERS} s")


def _cluster_failed(why: Exception | str) -> SandboxError:
    if isinstance(why, Exception):
        why = f"{type(why).__name__}: {why}"
    return SandboxError(
        f"The Dask cluster failed: {why}. Its scheduler and workers all need this version of replaybox. Finished "
        "trials are stored: run the rest with --resume."
    )
