import asyncio
import contextvars
import datetime as dt
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import freezegun
import pydantic
import pytest
import time_machine

from replaybox import Sandbox, SandboxError, current_trial, real_time, tool

STARTED = time.time()
INSTANT = dt.datetime(2020, 7, 1, 23, 30, 0, 123456, tzinfo=dt.UTC)
FREEZERS = {
    "freezegun": freezegun.freeze_time,
    "time-machine": lambda when: time_machine.travel(dt.datetime.fromisoformat(f"{when}T00:00Z"), tick=False),
}
either_freezer = pytest.mark.parametrize("freeze", FREEZERS.values(), ids=FREEZERS)


def now():
    return dt.datetime.now(dt.UTC)


def is_real(moment):
    return 0 <= moment.timestamp() - STARTED < 86400


@pytest.fixture
def pinned(tmp_path):
    path = tmp_path / "unused.jsonl"
    return lambda clock=INSTANT, **options: Sandbox(path, mode="live", isolated=True, clock=clock, **options)


def run_python(source):
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_wall_clock_reads_the_pinned_instant(pinned):
    with pinned():

        class Stamped(pydantic.BaseModel):
            at: dt.datetime = pydantic.Field(default_factory=dt.datetime.now)

        assert now() == INSTANT
        assert Stamped().at == INSTANT.replace(tzinfo=None)
        assert time.time() == INSTANT.timestamp()
        assert (str(dt.date.today()), time.strftime("%H:%M")) == ("2020-07-01", "23:30")
    assert is_real(now())
    assert not time_machine.escape_hatch.is_travelling()


def test_sleeps_and_timeouts_stay_real(pinned):
    async def main():
        async with pinned():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.Event().wait(), 0.02)
            assert now() == INSTANT

    started = time.monotonic()
    asyncio.run(main())
    assert time.monotonic() - started >= 0.02


def test_real_time_applies_to_its_block_and_its_context_only(pinned):
    with pinned():
        sibling = contextvars.copy_context()
        with real_time():
            assert is_real(now())
            assert sibling.run(now) == INSTANT
        assert now() == INSTANT


def test_a_task_that_outlives_its_trial_sees_real_time(pinned):
    with pinned():
        with pinned("2001-01-01"):
            assert now().year == 2001
        assert now() == INSTANT
    with pinned():
        leftover = contextvars.copy_context()
    with pinned("2001-01-01"):
        assert is_real(leftover.run(now))


def test_local_time_follows_the_timezone_and_the_machines_is_put_back(pinned):
    before = os.environ.get("TZ"), time.tzname
    with pinned(timezone="Asia/Tokyo"):
        assert f"{dt.datetime.now():%d %H:%M}" == "02 08:30"
    assert (os.environ.get("TZ"), time.tzname) == before


def test_an_unknown_timezone_is_an_error_that_names_the_nearest(pinned):
    with pytest.raises(SandboxError, match="Europe/Berlin"), pinned(timezone="Europe/Berlni"):
        pass


def test_a_clock_at_the_end_of_the_calendar_is_an_error(cassette):
    with pytest.raises(SandboxError, match="the year must be from 2 to 9998"):
        Sandbox(cassette, clock="9999-12-31T23:00:00-05:00")


def test_two_timezones_at_once_are_an_error(pinned):
    with pinned(timezone="Asia/Tokyo"):
        with pytest.raises(SandboxError, match="one time zone"), pinned():
            pass
        assert dt.datetime.now().hour == 8


@either_freezer
def test_a_cassette_records_the_users_freeze_and_replays_it_under_any_other(tmp_path, freeze):
    cassette = tmp_path / "c.jsonl"
    with freeze("2011-03-04"), Sandbox(cassette, mode="record"):
        assert str(now().date()) == "2011-03-04"
    with Sandbox(cassette, mode="replay"):
        assert str(now().date()) == "2011-03-04"
    with freeze("2033-01-01"):
        with Sandbox(cassette, mode="replay"):
            assert str(now().date()) == "2011-03-04"
            with real_time():
                assert is_real(now())
        assert now().year == 2033


@either_freezer
def test_the_timezone_and_asyncio_sleep_work_under_the_users_freeze(pinned, freeze):
    with freeze("2033-01-01"), pinned(timezone="Europe/Paris"):
        assert (now(), f"{dt.datetime.now():%d %H:%M}", dt.date.today().day) == (INSTANT, "02 01:30", 2)
        started = time.monotonic()
        time.sleep(0.002)
        assert time.monotonic() > started
        asyncio.run(asyncio.sleep(0.002))


@either_freezer
def test_a_freeze_started_or_moved_inside_the_sandbox_takes_over(pinned, freeze):
    with pinned():
        with freeze("1999-01-01"):
            assert now().year == 1999
        assert now() == INSTANT
    with freeze("2033-01-01") as outer, pinned():
        outer.move_to("2034-06-01")
        assert now().year == 2034


@either_freezer
def test_a_freeze_and_a_sandbox_may_end_in_either_order(pinned, freeze):
    zone = os.environ.get("TZ")
    earlier, later = freeze("1999-01-01"), freeze("1998-01-01")
    earlier.start()
    with pinned(timezone="Asia/Tokyo"):
        earlier.stop()
        assert (now(), dt.datetime.now().hour) == (INSTANT, 8)
        later.start()
    year = now().year
    later.stop()

    assert year == 1998
    assert is_real(now())
    assert os.environ.get("TZ") == zone
    assert not time_machine.escape_hatch.is_travelling()


def test_freezing_does_not_import_pytest_yet_a_later_pytest_has_time_machines_plugin(tmp_path):
    test = tmp_path / "test_later.py"
    test.write_text(
        "import datetime\n"
        "def test(time_machine):\n"
        "    time_machine.move_to('4 March 2011')\n"
        "    assert datetime.date.today().year == 2011\n"
    )
    output = run_python(f"""
        import os, sys, replaybox
        with replaybox.Sandbox({str(tmp_path / "c.jsonl")!r}, mode="live", clock="2020-01-01"):
            assert not {{"pytest", "dateutil.parser", "freezegun"}} & set(sys.modules)
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        import pytest
        sys.exit(pytest.main([{str(test)!r}, "-p", "time_machine", "-W", "error"]))
    """)
    assert "1 passed" in output


def test_a_first_sandbox_under_freezegun_works_on_a_machine_without_zone_files(tmp_path):
    output = run_python(f"""
        import datetime, zoneinfo, freezegun, replaybox
        zoneinfo.reset_tzpath([])
        def show():
            path = {str(tmp_path / "c.jsonl")!r}
            with replaybox.Sandbox(path, mode="live", clock="2020-01-01T00:00Z", timezone="Asia/Tokyo"):
                print(datetime.datetime.now())
        with freezegun.freeze_time("2033-01-01"):
            show()
        show()
    """)
    assert output.splitlines() == ["2020-01-01 09:00:00"] * 2


def test_a_suite_first_imported_under_freezegun_gives_each_task_its_own_clock(tmp_path):
    output = run_python(f"""
        import datetime, os, freezegun
        os.chdir({str(tmp_path)!r})
        with freezegun.freeze_time("2011-01-01"):
            from replaybox import Suite, Task
            tasks = [
                Task("recorded", "", [lambda outcome: outcome.output == 2011]),
                Task("pinned", "", [lambda outcome: outcome.output == 2020], clock="2020-01-01"),
            ]
            suite = Suite("s", lambda trial: datetime.date.today().year, tasks)
            print(suite.run(mode="record").pass_rate.low)
        with freezegun.freeze_time("2033-01-01"):
            print(suite.run().pass_rate.low)
        print(suite.run().pass_rate.low)
    """)
    assert output.split() == ["1.0"] * 3


def test_32_threads_and_200_tasks_never_see_one_anothers_answers_state_or_clock(tmp_path):
    threads, tasks = 32, 200
    live = []

    @tool(read_only=True, ignore="number")  # Here the cassette selects the answer, not the closure.
    def whoami():
        live.append(number)
        return number

    def box(number, mode):
        clock = INSTANT + dt.timedelta(days=number)
        return Sandbox(tmp_path / f"{number}.jsonl", mode=mode, clock=clock, state={"seen": [number]})

    def look():
        answer = whoami()
        current_trial().state["seen"].append(answer)
        return answer, (now() - INSTANT).days

    def in_thread(number):
        with box(number, "replay") as sandbox:
            all_open.wait(60)
            seen = {look() for _ in range(5)}
            all_open.wait(60)
        return seen, sandbox.outcome["seen"]

    async def in_task(number, tasks_open):
        async with box(number, "replay") as sandbox:
            if await tasks_open.wait() == 0:
                await asyncio.to_thread(all_open.wait, 60)
            seen = set()
            for _ in range(5):
                seen.add(look())
                await asyncio.sleep(0)
            if await tasks_open.wait() == 0:
                await asyncio.to_thread(all_open.wait, 60)
        return seen, sandbox.outcome["seen"]

    async def all_tasks():
        tasks_open = asyncio.Barrier(tasks)
        return await asyncio.gather(*(in_task(threads + n, tasks_open) for n in range(tasks)))

    for number in range(threads + tasks):
        with box(number, "record"):
            whoami()
    live.clear()
    all_open = threading.Barrier(threads + 1)
    with ThreadPoolExecutor(threads) as pool:
        from_threads = pool.map(in_thread, range(threads))
        from_tasks = asyncio.run(all_tasks())

    assert [*from_threads, *from_tasks] == [({(n, n)}, [n] * 6) for n in range(threads + tasks)]
    assert live == []


def test_the_time_as_text_is_frozen_too(cassette):
    with Sandbox(cassette, mode="record", clock="2020-01-01T09:00:00Z"):
        assert time.ctime() == time.asctime() == "Wed Jan  1 09:00:00 2020"
        assert time.ctime(0) == "Thu Jan  1 00:00:00 1970"


def read_in_a_thread(read):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(read()))
    thread.start()
    thread.join()
    return seen[0]


def test_a_plain_thread_sees_its_trials_clock_until_the_trial_ends(pinned):
    over, late = threading.Event(), []
    outliving = threading.Thread(target=lambda: (over.wait(60), late.append(now())))

    with pinned():
        assert read_in_a_thread(lambda: read_in_a_thread(now)) == INSTANT
        assert tool(read_only=True, name="look")(lambda: read_in_a_thread(now))() == INSTANT
        with real_time():
            assert is_real(read_in_a_thread(now))
        outliving.start()
    with pinned(INSTANT + dt.timedelta(days=1)):
        over.set()
        outliving.join()

    assert is_real(late[0])


BOOKINGS = """
import datetime as dt
from typing import Annotated
import pydantic

class Stay(pydantic.BaseModel):
    arrival: pydantic.FutureDate | None = None
    paid: Annotated[dt.datetime, pydantic.PastDatetime()] | None = None

class Booking(pydantic.BaseModel):
    stays: list[Stay]

def errors(**stay):
    try:
        Booking(stays=[stay])
    except pydantic.ValidationError as error:
        return [each["type"] for each in error.errors()]

schema = Booking.model_json_schema()
from replaybox import Sandbox
with Sandbox("c.jsonl", mode="record", clock="2020-07-01T23:30:00Z", timezone="Asia/Tokyo"):
    assert errors(arrival="2020-07-03", paid="2020-07-02T08:29") is None
    assert errors(arrival="2020-07-02", paid="2020-07-01T23:31Z") == ["date_future", "datetime_past"]
    assert pydantic.TypeAdapter(pydantic.FutureDatetime).validate_python("2020-07-02T00:00Z")
assert errors(arrival="2020-07-03", paid="2020-07-03T00:00Z") == ["date_future"]
assert Booking.model_json_schema() == schema
"""


def test_pydantics_past_and_future_follow_the_trial_also_in_models_older_than_the_sandbox(project):
    done = subprocess.run([sys.executable, project.write("bookings.py", BOOKINGS)], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
