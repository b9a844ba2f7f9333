"""record-reads adds reads to a cassette, and never sends a write or calls `setup`."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.interpreters import PYTEST, pytest_python

from replaybox import CassetteMiss, Sandbox, Suite, Task, tool

pytestmark = pytest.mark.usefixtures("project")


class Staging:
    def __init__(self, *, simulates=False):
        orders, log = self.orders, self.log = {"A": "paid", "B": "paid"}, []

        @tool(read_only=True, scope="orders/{id}")
        def status(id):
            log.append(f"status {id}")
            return orders[id]

        def simulate_refund(state, id):
            state[id] = "refunded"

        @tool(scope="orders/{id}", simulate=simulate_refund if simulates else None)
        def refund(id):
            log.append(f"refund {id}")
            orders[id] = "refunded"

        self.status, self.refund = status, refund

    def setup(self):
        self.log.append("setup")
        self.orders.update(A="paid", B="paid")


@pytest.fixture
def staging():
    return Staging()


def test_reads_are_recorded_and_an_unknown_write_is_a_miss(cassette, staging):
    with pytest.raises(CassetteMiss, match="sends none"), Sandbox(cassette, mode="record-reads", setup=staging.setup):
        staging.status("A"), staging.refund("A")
    with Sandbox(cassette, mode="replay"):
        assert staging.status("A") == "paid"
    assert staging.log == ["status A"]


def test_no_read_is_recorded_in_the_middle_of_a_recording_that_writes(cassette, staging):
    has_written, seen = threading.Event(), []

    def read():
        has_written.wait(10)
        with Sandbox(cassette.with_stem("reads"), mode="record-reads", setup=staging.setup):
            seen.append(staging.status("A"))

    reader = threading.Thread(target=read)
    reader.start()
    with Sandbox(cassette, mode="record", setup=staging.setup):
        staging.refund("A")
        has_written.set()
        reader.join(0.5)
        tool(staging.setup, name="undo")()
    reader.join(10)

    assert seen == ["paid"]


def test_after_a_replayed_write_only_what_cannot_see_it_goes_live(cassette, staging):
    with Sandbox(cassette, mode="record", setup=staging.setup):
        staging.refund("A")
    staging.log.clear()

    box = Sandbox(cassette, mode="record-reads", setup=staging.setup)
    with pytest.raises(CassetteMiss, match=r"can see refund\(id='A'\), which was not sent"), box:
        staging.refund("A"), staging.status("B"), staging.status("A")
    assert (box.mode, staging.log) == ("record-reads", ["status B"])


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_what_an_earlier_recording_wrote_is_not_stored_as_the_start(cassette, staging, has_snapshot):
    hooks = {"snapshot": lambda: staging.orders} if has_snapshot else {}
    with Sandbox(cassette, mode="record", **hooks):
        staging.refund("A")
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="record-reads", **hooks):
        staging.status("A")
    assert staging.log == ["refund A"]


def test_a_snapshot_shows_that_an_earlier_write_was_undone(cassette, staging):
    with Sandbox(cassette, mode="record", snapshot=lambda: staging.orders):
        staging.refund("A")
    staging.orders["A"] = "paid"
    with Sandbox(cassette, mode="record-reads", snapshot=lambda: staging.orders):
        assert staging.status("A") == "paid"


def test_a_checked_simulator_takes_a_trial_past_an_unknown_write(cassette):
    staging = Staging(simulates=True)
    hooks = {"setup": staging.setup, "snapshot": lambda: staging.orders}
    with pytest.raises(CassetteMiss, match="no recording checks"), Sandbox(cassette, mode="record-reads", **hooks):
        staging.refund("B")
    with Sandbox(cassette, mode="record", **hooks):
        staging.refund("A")
    staging.setup()
    staging.log.clear()

    for mode in ("record-reads", "replay"):
        with Sandbox(cassette, mode=mode, **hooks) as box:
            staging.refund("B")
            assert staging.status("A") == "paid"
        assert dict(box.outcome) == {"A": "paid", "B": "refunded"}
    assert staging.log == ["status A"]


def test_work_that_no_tool_stands_for_is_stopped(cassette):
    with pytest.raises(CassetteMiss, match="was stopped"), Sandbox(cassette, mode="record-reads"):
        subprocess.run([sys.executable, "-c", "open('written', 'w')"], check=True)
    assert not Path("written").exists()


def test_trials_read_side_by_side():
    together = threading.Barrier(3, timeout=20)

    @tool(read_only=True)
    def meet(index):
        together.wait()
        return index

    task = Task("t", "", lambda outcome: True)
    suite = Suite("s", lambda trial: meet(trial.index), [task], cassettes=Path.cwd(), setup=pytest.fail)
    assert suite.run("record-reads", trials=3).exit_code == suite.run(trials=3).exit_code == 0


def test_the_command_never_advises_a_mode_that_writes(project):
    project.write(
        "suite.py",
        """
        from pathlib import Path
        from replaybox import Suite, Task, tool

        @tool
        def send():
            Path("sent").touch()

        suite = Suite("s", lambda trial: send(), [Task("t", "", bool)])
        """,
    )
    for command in ("record", "eval"):
        assert "--resume last --record-reads" in project.sandbox(command, "suite.py", "--record-reads", code=3).stdout
    assert not Path("sent").exists()


def test_every_trial_of_a_pytest_test_keeps_to_reads(project):
    project.write(
        "test_it.py",
        """
        import pytest

        @pytest.mark.trials(2)
        def test_it(sandbox):
            assert sandbox.mode == "record-reads"
        """,
    )
    command = pytest_python(
        *PYTEST, "--disable-plugin-autoload", "-preplaybox", "--sandbox-mode=record-reads", "--sandbox-fresh"
    )
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
