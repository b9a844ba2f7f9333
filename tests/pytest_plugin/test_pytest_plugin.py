"""Each test runs pytest in a child process, on a project of its own."""

import os
import re
import subprocess
import sys
import textwrap

import pytest
from support.interpreters import PYTEST, pytest_python

HEADER = """
import asyncio, datetime, os, pathlib, pytest
from replaybox import tool

def log(text):
    with open(pathlib.Path(__file__).with_name("log"), "a") as file:
        print(text, file=file)

@tool(read_only=True)
def price(item):
    log("live")
    return int(os.environ.get("PRICE", 1))
"""


class Project:
    def __init__(self, root):
        self.root = root
        (root / "pyproject.toml").write_text("[tool.pytest.ini_options]\nfilterwarnings = ['error']\n")

    def write(self, source, name="test_shop.py"):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(HEADER + textwrap.dedent(source))

    def run(self, *arguments, plugins=(), cold=False, **variables):
        (self.root / "log").write_text("")
        env = {name: value for name, value in os.environ.items() if name != "CI" and not name.startswith("PYTEST_")}
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200", **variables}
        loading = [f"-p{name}" for name in ("replaybox", *plugins)]
        arguments = [*PYTEST, "-rA", f"--basetemp={self.root / 'tmp'}", *loading, *arguments]
        command = [sys.executable, *arguments] if cold else pytest_python(*arguments)
        done = subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True, timeout=200)
        self.output = done.stdout + done.stderr
        print(self.output)
        self.log = (self.root / "log").read_text().split()
        found = re.findall(r"^(PASSED|FAILED|ERROR|XFAIL) \S+?::(\S+)", done.stdout, re.MULTILINE)
        return {name: result.lower() for result, name in found}

    @property
    def cassettes(self):
        folder = self.root / "cassettes"
        return {path.relative_to(folder).as_posix() for path in folder.rglob("*.jsonl")}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_fixture_records_once_then_replays_unless_told_otherwise(project):
    project.write("def test_price(sandbox): log(price('mug'))")
    passed = {"test_price": "passed"}

    assert project.run(CI="true") == {"test_price": "error"}
    assert "--sandbox-mode" in project.output
    assert (project.run(), project.log) == (passed, ["live", "1"])
    assert project.cassettes == {"test_shop/test_price.jsonl"}
    assert (project.run("--sandbox-mode=live", PRICE="2"), project.log) == (passed, ["live", "2"])
    assert (project.run(PRICE="2"), project.log) == (passed, ["1"])
    assert (project.run("--sandbox-fresh", PRICE="3"), project.log) == (passed, ["live", "3"])

    project.write("def test_price(sandbox): assert price('mug') == 3")
    assert project.run("--sandbox-fresh", PRICE="4") == {"test_price": "failed"}
    assert (project.run("--sandbox-mode=replay"), project.log) == (passed, [])


def test_advice_names_pytests_options_only_for_the_fixture_and_leaves_the_users_text_alone(project):
    project.write("def test_price(sandbox): price('mug')")
    project.run()
    project.write(
        """
        from replaybox import Sandbox

        def test_price(sandbox): price("--" + "fresh fish")

        def test_own_sandbox():
            with Sandbox("cassettes/test_shop/test_price.jsonl"):
                price("cup")
        """
    )

    assert project.run() == {"test_price": "failed", "test_own_sandbox": "failed"}
    with_fixture, without = re.split(r"_+ test_own_sandbox _+", project.output)
    assert "--fresh fish" in with_fixture
    assert "run once with --sandbox-mode=record" in with_fixture
    assert 'run once with mode="record"' in without.partition("short test summary")[0]


def test_markers_add_up_and_every_test_has_its_own_cassette(project):
    project.write("""
        pytestmark = pytest.mark.sandbox(clock="2020-01-01", state={"n": 1})

        @pytest.mark.sandbox(state={"n": 2})
        def test_nearest(sandbox):
            assert (sandbox.outcome["n"], datetime.date.today().year) == (2, 2020)
            sandbox.trial.state["n"] = 3
            assert sandbox.outcome["n"] == 3

        class TestShop:
            @pytest.mark.parametrize("item", ["mug", "../a", "..:a", "x" * 300], ids=str)
            def test_item(self, item, tmp_path, monkeypatch):
                monkeypatch.chdir(tmp_path)
                price(item)

        @pytest.mark.sandbox("cassettes/named.jsonl")
        def test_named():
            price("mug")
    """)
    assert list(project.run().values()) == ["passed"] * 6
    assert {"named.jsonl", "test_shop/TestShop.test_item[mug].jsonl"} < project.cassettes
    assert len([name for name in project.cassettes if name.startswith("test_shop/TestShop.test_item[")]) == 4


def test_a_miss_fails_the_test_once_whatever_the_agent_does_with_it(project):
    project.write("""
        ITEM = os.environ.get("ITEM", "mug")

        def test_plain(sandbox):
            price(ITEM)

        def test_swallowed(sandbox):
            try:
                price(ITEM)
            except BaseException:
                pass

        @pytest.fixture
        def tidy(sandbox):
            yield
            price(ITEM)

        def test_teardown(tidy):
            pass

        @pytest.fixture
        def prepared(sandbox):
            price(ITEM)

        def test_setup(prepared):
            pass
    """)
    project.run()
    results = project.run(ITEM="cup")
    assert results == {
        "test_plain": "failed",
        "test_swallowed": "failed",
        "test_teardown": "error",
        "test_setup": "error",
    }
    assert "no recording of price(item='cup')" in project.output
    assert project.log == []


def test_trials_get_fresh_fixtures_and_are_reported_as_one_test(project):
    project.write("""
        import unittest

        @pytest.fixture(scope="module")
        def server():
            log("start")
            yield
            log("stop")

        @pytest.fixture
        def basket():
            return []

        class TestFresh:
            @pytest.mark.trials(3)
            def test_fresh(self, server, basket, tmp_path, sandbox):
                assert not basket and not vars(self) and not list(tmp_path.iterdir())
                basket.append(1), (tmp_path / "file").touch()
                self.used = True
                log(sandbox.trial.index)

        @pytest.mark.trials(8)
        def test_flaky(sandbox):
            assert sandbox.trial.index != 2

        @pytest.mark.trials(5, k=1, min_pass_k=0.8)
        def test_good_enough(sandbox):
            assert sandbox.trial.index != 4

        @pytest.mark.xfail(strict=True)
        @pytest.mark.trials(2)
        def test_expected(sandbox):
            assert sandbox.trial.index

        class TestUnit(unittest.TestCase):
            runs = []

            @pytest.mark.trials(3)
            def test_unit(self):
                self.runs.append(1)
                self.assertNotEqual(len(self.runs), 2)

        class TestOwnFixture:
            runs = []

            @pytest.fixture
            def sandbox(self):
                self.runs.append(1)

            @pytest.mark.trials(2)
            def test_own(self):
                assert len(self.runs) == 1

        @pytest.mark.trials(4)
        def test_skipped():
            log("skip")
            pytest.skip()
    """)
    assert project.run("--junitxml=out.xml") == {
        "TestFresh::test_fresh": "passed",
        "test_flaky": "failed",
        "test_good_enough": "passed",
        "test_expected": "xfail",
        "TestUnit::test_unit": "failed",
        "TestOwnFixture::test_own": "failed",
    }
    assert project.log == ["start", "0", "1", "2", "skip", "stop"]
    assert "test_flaky  7/8 passed, pass^8 0.00" in project.output
    assert "test_good_enough  4/5 passed, pass^1 0.80" in project.output
    assert "test_unit  2/3 passed" in project.output
    assert "assert 2 != 2" in project.output
    assert (project.root / "out.xml").read_text().count('name="trials" value="7/8 passed') == 1


def test_a_first_run_records_every_trial_and_later_misses_stay_in_n(project):
    project.write("""
        def shop(sandbox):
            price(sandbox.trial.index or os.environ.get("ITEM"))

        @pytest.mark.trials(4)
        def test_all(sandbox):
            shop(sandbox)

        @pytest.mark.trials(4, k=1, min_pass_k=0.75)
        def test_most(sandbox):
            shop(sandbox)
    """)
    passed = {"test_all": "passed", "test_most": "passed"}
    assert (project.run(), project.log) == (passed, ["live"] * 8)
    assert (project.run("--sandbox-fresh"), project.log) == (passed, ["live"] * 8)
    assert (project.run(), project.log) == (passed, [])
    assert (project.run(ITEM="cup"), project.log) == ({"test_all": "failed", "test_most": "passed"}, [])
    assert "Unresolved: 3/4 passed, 1 unresolved, pass^4 0.00 to 1.00" in project.output


def test_a_live_backends_outage_is_unresolved_and_too_many_calls_a_failure(project):
    project.write("""
        pytestmark = pytest.mark.trials(2)

        @tool(read_only=True)
        def down():
            raise ConnectionRefusedError

        def test_outage():
            down()

        @pytest.mark.sandbox(max_calls=1)
        def test_budget():
            price(1), price(2)
    """)
    assert project.run("--sandbox-mode=live") == {"test_outage": "failed", "test_budget": "failed"}
    assert "test_outage  0/2 passed, 2 unresolved" in project.output
    assert "test_budget  0/2 passed, pass^2 0.00" in project.output


def test_the_fixture_records_a_surrounding_freeze_and_replays_it_under_another(project):
    (project.root / "test_frozen.py").write_text(
        textwrap.dedent("""
        import datetime, os, freezegun, pytest

        @pytest.fixture(autouse=True)
        def frozen():
            with freezegun.freeze_time(os.environ["DAY"]):
                yield

        def test_recorded(sandbox):
            assert datetime.date.today().year == 2011

        @pytest.mark.sandbox(clock="2020-01-01")
        def test_pinned():
            assert datetime.date.today().year == 2020
    """)
    )
    for day in ("2011-03-04", "2033-01-01"):
        assert project.run(DAY=day) == {"test_recorded": "passed", "test_pinned": "passed"}


def test_async_and_frozen_tests_work_beside_the_other_plugins_and_under_xdist(project):
    project.write("""
        import freezegun, pytest_asyncio

        pytestmark = pytest.mark.trials(2)

        async def check():
            await asyncio.sleep(0.001)
            assert (await asyncio.to_thread(price, "mug"), datetime.date.today().year) == (1, 2020)

        @pytest_asyncio.fixture
        async def client():
            yield

        @pytest.mark.asyncio
        @pytest.mark.sandbox(clock="2020-06-01")
        async def test_asyncio(client, sandbox):
            await check()

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio"

        @pytest.fixture(scope="module")
        async def older_than_the_sandbox(anyio_backend):
            yield

        @pytest.mark.anyio
        @pytest.mark.sandbox(clock="2020-06-01")
        async def test_anyio(older_than_the_sandbox, sandbox):
            await check()

        @freezegun.freeze_time("2020-06-01")
        def test_freezegun(sandbox):
            asyncio.run(check())

        @pytest.mark.time_machine("2020-06-01")
        def test_time_machine(sandbox):
            asyncio.run(check())

        @pytest.mark.vcr
        @pytest.mark.block_network
        def test_recording(sandbox):
            assert price("mug") == 1
    """)
    with (project.root / "pyproject.toml").open("a") as settings:
        settings.write("asyncio_default_fixture_loop_scope = 'function'")
    plugins = ["asyncio", "anyio", "time_machine", "recording", "xdist"]
    assert list(project.run(plugins=plugins).values()) == ["passed"] * 5
    assert project.log == ["live"] * 5
    assert list(project.run("-n2", plugins=plugins, cold=True, PRICE="2").values()) == ["passed"] * 5
    assert project.output.count("2/2 passed, pass^2 1.00") == 5
    assert project.log == []


def test_mistakes_are_named_and_never_tolerated_as_failed_trials(project):
    project.write("""
        @pytest.mark.trials(2, k=3)
        def test_k(): pass

        @pytest.mark.trials(0)
        def test_n(): pass

        @pytest.mark.trials(2, min_pass=0.5)
        def test_keyword(): pass

        @pytest.mark.sandbox(snapshop=dict)
        def test_option(): pass

        @pytest.mark.trials(3, min_pass_k=0)
        def test_unstorable():
            price(object())
    """)
    for folder in "ab":
        project.write("def test_twin(sandbox): pass", f"{folder}/test_twins.py")
    results = project.run("--import-mode=importlib")

    errors = dict.fromkeys(["test_k", "test_n", "test_keyword", "test_option", "test_twin"], "error")
    assert results == {**errors, "test_unstorable": "failed"}
    for message in ("k=3 but only n=2", "`n` is wrong", "`min_pass` is wrong", "snapshop", "would share"):
        assert message in project.output


def test_a_project_that_does_not_use_the_plugin_imports_nothing_more(project):
    (project.root / "test_plain.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    assert {m for m in sys.modules if 'replaybox' in m} == {'replaybox', 'replaybox._pytest_plugin'}\n"
    )
    assert project.run(cold=True) == {"test_imports": "passed"}


@pytest.mark.parametrize("way_out", ["skip", "xfail"])
def test_a_later_skip_does_not_hide_a_failed_trial(way_out, project):
    project.write(
        f"""
        @pytest.mark.trials(3)
        def test_price(sandbox):
            if sandbox.trial.index == 1:
                pytest.{way_out}()
            assert sandbox.trial.index == 2
        """
    )
    assert project.run() == {"test_price": "failed"}


def test_a_failed_subtest_fails_its_trial(project):
    project.write("""
        import unittest

        @pytest.mark.trials(4, k=1, min_pass_k=0.75)
        def test_fixture(sandbox, subtests):
            with subtests.test("price"):
                assert sandbox.trial.index != 1

        class TestOld(unittest.TestCase):
            runs = []

            @pytest.mark.trials(4)
            def test_method(self):
                self.runs.append(1)
                with self.subTest("price"):
                    assert len(self.runs) != 2
    """)
    results = project.run()

    assert (results["test_fixture"], results["TestOld::test_method"]) == ("passed", "failed")
    assert re.findall(r"::(test_\w+)  (\d/4) passed", project.output) == [
        ("test_method", "3/4"),
        ("test_fixture", "3/4"),
    ]


def test_an_async_unittest_runs_in_its_trial_and_an_exit_is_one_failed_trial(project):
    project.write("""
        import sys, unittest
        from replaybox import current_trial

        @pytest.mark.trials(2)
        class TestAsync(unittest.IsolatedAsyncioTestCase):
            async def test_method(self):
                current_trial()

        @pytest.mark.trials(4, k=1, min_pass_k=0.75)
        def test_exit(sandbox):
            if sandbox.trial.index == 1:
                sys.exit(1)
    """)

    assert project.run() == {"TestAsync::test_method": "passed", "test_exit": "passed"}
    assert "3/4 passed" in project.output


def declare_markers(project, *lines):
    (project.root / "pyproject.toml").write_text(f"[tool.pytest.ini_options]\nmarkers = {list(lines)}\n")


def test_a_projects_own_markers_of_the_same_names_are_left_alone(project):
    declare_markers(project, "sandbox(region): needs the payment sandbox", "trials: about free trials")
    project.write("""
        @pytest.mark.sandbox
        def test_bare(): price("mug")

        @pytest.mark.sandbox("eu", account="test")
        @pytest.mark.trials(3)
        def test_with_arguments(): price("mug")

        @pytest.mark.sandbox("eu")
        def test_with_the_fixture(sandbox): price("mug")
    """)

    assert set(project.run().values()) == {"passed"}
    assert (project.log, project.cassettes) == (["live"] * 3, {"test_shop/test_with_the_fixture.jsonl"})


def test_an_undeclared_marker_is_the_projects_if_its_conftest_acts_on_it(project):
    conftest = "def pytest_runtest_setup(item):\n    item.get_closest_marker('sandbox')\n"
    (project.root / "test_pay.py").write_text(
        "import pytest\n@pytest.mark.sandbox\ndef test_bare(): pass\n@pytest.mark.sandbox('eu')\ndef test_word(): pass"
    )
    (project.root / "conftest.py").write_text(conftest)
    assert (project.run(), project.cassettes) == ({"test_bare": "passed", "test_word": "passed"}, set())

    (project.root / "conftest.py").write_text(f"import replaybox\n{conftest}")
    assert project.run() == {"test_bare": "passed", "test_word": "error"}
    assert project.cassettes == {"test_pay/test_bare.jsonl"} and "declare it under `markers`" in project.output


def test_a_project_that_declares_our_marker_keeps_its_sandboxes(project):
    project.write("""
        @pytest.mark.sandbox
        def test_recorded(): price("mug")

        @pytest.mark.sandbox(timezone="Asia/Tokyo")
        def test_with_options(): price("mug")
    """)
    declare_markers(project, "sandbox: see replaybox")
    project.run("-k", "recorded")
    declare_markers(project, "sandbox: replays the tools")

    assert set(project.run().values()) == {"passed"}
    assert (project.log, len(project.cassettes)) == (["live"], 2)
