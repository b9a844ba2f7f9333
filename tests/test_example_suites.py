"""The example suites, run by the `sandbox` command in a copy of the repository's examples and cassettes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.interpreters import replaybox_python

ROOT = Path(__file__).parent.parent
COMMAND = "from replaybox._cli import main; main()"
IN_2041 = "import time_machine; time_machine.travel('2041-12-31T23:59:59').start(); "
WITHOUT_BACKEND = "import sys; sys.modules['refund_backend'] = None; "


@pytest.fixture
def project(tmp_path):
    for folder in ("examples", "cassettes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "pyproject.toml").touch()
    return tmp_path


@pytest.fixture
def command(project):
    def run(line, *, exits=0, before="", **variables):
        arguments = ["-c", before + COMMAND, *line.split()]
        arguments = [sys.executable, *arguments] if before else replaybox_python(*arguments)
        done = subprocess.run(arguments, cwd=project, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == exits, done.stdout + done.stderr
        return done.stdout

    return run


def result(project, name="run.json"):
    return json.loads((project / name).read_text())


@pytest.mark.parametrize(
    ("prompt", "exits", "passed", "pass_hat_8", "zone"),
    [("A", 1, [7] * 16, 0, "Pacific/Kiritimati"), ("B", 0, [8] * 14 + [0] * 2, 0.875, "Pacific/Pago_Pago")],
)
def test_refunds_replay_on_any_date_in_any_zone_with_no_backend(
    project, command, prompt, exits, passed, pass_hat_8, zone
):
    line = "eval examples/refunds --replay --json run.json"
    command(line, exits=exits, before=IN_2041 + WITHOUT_BACKEND, REFUNDS_PROMPT=prompt, TZ=zone)

    run = result(project)
    assert [task["passed"] for task in run["tasks"]] == passed
    assert run["pass_rate"] == {"low": 0.875, "high": 0.875}
    assert run["pass_hat_k"] == {"low": pass_hat_8, "high": pass_hat_8}


def test_one_command_tells_prompts_a_and_b_apart(project, command):
    command("eval examples/refunds --param prompt=A --param prompt=B --json run.json", exits=1, before=WITHOUT_BACKEND)

    run = result(project)
    assert [(each["passed"], each["pass_hat_k"]["low"]) for each in run["variants"]] == [(112, 0), (112, 0.875)]
    assert [(each["better"], each["metric"]) for each in run["differences"] if each["significant"]] == [
        (1, "pass_hat_k")
    ]


def test_a_lost_reply_makes_a_solid_agent_refund_twice_unless_it_sends_a_key(project, command):
    variants = "--param retry=blind --param retry=keyed --fault lost-reply --no-simulators"
    command(f"eval examples/refunds --tag pays {variants} --json run.json", exits=1, before=WITHOUT_BACKEND)

    scores = [
        (each["pass_hat_k"]["low"], each["pass_hat_k"]["high"], each["struck"]) for each in result(project)["variants"]
    ]
    assert scores == [(1, 1, None), (0, 0, 64), (1, 1, None), (1, 1, 64)]


def test_going_from_prompt_b_to_a_fails_the_baseline_gate(command):
    command("eval examples/refunds --json b.json")
    command("eval examples/refunds --baseline b.json")
    command("eval examples/refunds --baseline b.json", exits=1, REFUNDS_PROMPT="A")


def test_simulators_decide_a_prompt_that_was_never_recorded_and_the_backend_agrees(project, command):
    command("eval examples/refunds --no-simulators", exits=3, REFUNDS_PROMPT="C")
    command("eval examples/refunds --json run.json", exits=1, before=WITHOUT_BACKEND, REFUNDS_PROMPT="C")

    run = result(project)
    assert (run["unresolved"], run["failed"], run["simulated"]) == (0, 20, 20)
    assert "128 of 128 trials agree" in command("confirm last", REFUNDS_PROMPT="C")


def test_refunds_can_be_recorded_again_from_the_real_backend(project, command):
    shutil.rmtree(project / "cassettes")
    command("record examples/refunds -n 8 --task broken-order --task one-day-late", REFUNDS_PROMPT="A")
    command("eval examples/refunds --task broken-order --task one-day-late", before=WITHOUT_BACKEND)


def test_a_backend_that_fails_at_random_is_flaky_live_and_solid_in_replay(project, command):
    tasks = "examples/refunds --task broken-order -n 40"
    command(f"eval {tasks} --live --json live.json", exits=1, REFUNDS_FAILURE_RATE="0.5")
    command(f"eval {tasks} --replay --json replay.json", REFUNDS_FAILURE_RATE="0.5")

    assert [result(project, name)["tasks"][0]["shape"] for name in ("live.json", "replay.json")] == ["flaky", "solid"]
    assert "environment" in command("compare live.json replay.json").lower()


def test_the_pytest_example_replays_its_committed_cassettes(project):
    source = WITHOUT_BACKEND + "import pytest; sys.exit(pytest.main(['examples/test_refund_agent.py']))"
    env = os.environ | {"CI": "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-c", source], cwd=project, env=env, capture_output=True, text=True)
    assert "2 passed" in done.stdout


def test_the_sqlalchemy_shop_records_and_replays(project, command):
    command("record examples/sqlalchemy_shop")
    command("eval examples/sqlalchemy_shop --replay --json run.json")
    assert [task["passed"] for task in result(project)["tasks"]] == [8, 8]


def test_a_tasks_view_leaves_out_the_turns_that_repeat_the_prompt_and_the_output(command):
    command("eval examples/sdk_agent -n 1 --task redirect-openai", OPENAI_API_KEY="", ANTHROPIC_API_KEY="")

    views = [command(f"show last redirect-openai {option}") for option in ("", "--full")]

    brief, full = ({line.split()[0] for line in view.splitlines() if line} for view in views)
    assert full - brief == {"user", "assistant", "took"} and {"prompt", "output"} <= brief


def test_staging_is_gated_with_no_write_sent(project, command):
    writes = str(project / "writes")
    command("record examples/staging --record-reads", BILLING_WRITES=writes)
    for agent, exits, passed in (("careful", 0, [8, 8, 8]), ("hasty", 1, [8, 4, 4])):
        command("eval examples/staging --json run.json", exits=exits, AGENT=agent, BILLING_WRITES=writes)
        assert [task["passed"] for task in result(project)["tasks"]] == passed
    assert not Path(writes).exists()


def test_the_local_world_needs_no_cassette(project, command):
    command("eval examples/local_world --json run.json")
    assert result(project)["tasks"][0]["passed"] == 8
