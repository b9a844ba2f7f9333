"""A real scheduler and two workers on loopback, in a folder of their own."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from scripted_model import ScriptedModel
from support.spread_suites import ASKING, SEEDED, SHOP, is_alive, scores, trials, wait_until

pytest.importorskip("distributed")

SCHEDULER = """
import asyncio, distributed
async def serve():
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as it:
        print(it.address, flush=True)
        await it.finished()
asyncio.run(serve())
"""
WORKER = """
import asyncio, distributed, sys
async def serve():
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "local_directory": "."}
    async with distributed.Worker(sys.argv[1], host="127.0.0.1", nthreads=1, **options) as it:
        print("ready", flush=True)
        await it.finished()
asyncio.run(serve())
"""


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.workers = folder, stack, []
        self.address = self.start(SCHEDULER).stdout.readline().strip()

    def start(self, code, *arguments):
        env = os.environ | {"SCRATCH": str(self.folder)}
        command = [sys.executable, "-c", code, *arguments]
        process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=subprocess.PIPE, text=True)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def staff(self):
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        new = [self.start(WORKER, self.address) for _ in range(2 - len(self.workers))]
        assert all(worker.stdout.readline() for worker in new)
        self.workers += new


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture
def cluster(running_cluster, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(running_cluster.folder))
    running_cluster.staff()
    return running_cluster


def test_killing_a_worker_mid_run_changes_no_result_and_no_shared_disk_is_needed(project, cluster):
    pausing = """
        plain = suite.agent
        def pausing(trial):
            answer = plain(trial)
            if scratch("armed").exists() and trial.index == 2 and first_time("victim"):
                scratch("victim").write_text(f"{os.getppid()} {os.getpid()}")
                time.sleep(600)
            return answer
        suite.agent = pausing
    """
    project.write("evals/suite.py", SHOP, SEEDED, pausing)
    project.sandbox("record", "evals", "-n", 8, code=0)
    project.sandbox("eval", "evals", "--out", "here", code=1)
    (cluster.folder / "armed").touch()
    victim = cluster.folder / "victim"

    with project.start("eval", "evals", "--dask", cluster.address, "--out", "there") as run:
        dask_pid, own_pid = map(int, wait_until(lambda: victim.exists() and victim.read_text()).split())
        for name in ("evals", "cassettes"):
            (project.root / name).rename(project.root / f"{name}-away")
        [doomed] = [worker for worker in cluster.workers if worker.pid == dask_pid]
        doomed.kill()
        doomed.wait()
        output = run.communicate(timeout=90)

    assert run.returncode == 1, output
    assert trials(project.root / "there") == trials(project.root / "here")
    assert scores(project.root / "there")["tasks"] == scores(project.root / "here")["tasks"]
    wait_until(lambda: not is_alive(own_pid), 5)


def test_a_lost_trial_keeps_the_answers_that_the_model_gave_and_the_limit_is_shared(project, cluster):
    agent = """
        def agent(trial):
            answer = ask(str(trial.index))
            if trial.index == 5 and first_time("lost"):
                time.sleep(1.5)
                scratch("lost").write_text(str(os.getppid()))
                time.sleep(600)
            return answer
        suite = Suite("s", agent, [Task("t", "Go.", [lambda outcome: outcome.output == "right"], state={})])
    """
    project.write("suite.py", SHOP, ASKING, agent)
    arrivals, answers, lost = [], iter(["wrong"]), cluster.folder / "lost"

    def script(chat):
        arrivals.append(time.monotonic())
        return next(answers, "right") if chat.prompt == "5" else "right"

    with ScriptedModel(script) as model:
        (cluster.folder / "model").write_text(model.openai_url)
        options = ("--dask", cluster.address, "--requests-per-minute", 150, "--out", "run")
        with project.start("eval", "suite.py", *options) as run:
            pid = int(wait_until(lambda: lost.exists() and lost.read_text()))
            [doomed] = [worker for worker in cluster.workers if worker.pid == pid]
            doomed.kill()
            doomed.wait()
            output = run.communicate(timeout=90)

    assert run.returncode == 1, output
    assert [line["index"] for line in trials(project.root / "run") if line["verdict"] != "passed"] == [5]
    assert len(arrivals) == 8 and arrivals[-1] - arrivals[0] > 7 * 0.4 - 0.5


def test_the_suite_its_modules_and_files_travel_but_secrets_and_environments_do_not(project, cluster):
    suite = """
        from pathlib import Path
        from app.agent import agent
        from replaybox import Suite, Task
        suite = Suite("s", agent, [Task("t", "Go.", [lambda outcome: True], files="fixtures")])
    """
    agent = """
        from pathlib import Path
        def agent(trial):
            root = Path(__file__).parents[1]
            return [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]
    """
    travelling = {"evals/suite.py": suite, "app/__init__.py": "", "app/agent.py": agent, "app/prompt.txt": "Be kind."}
    travelling |= {"evals/password-reset.csv": "", "evals/secret_santa.py": "", "fixtures/.editorconfig": ""}
    staying = [".env", "prod.env", "id_rsa", "tls.pem", "credentials.json", "secrets.yaml", "secrets.py", "local.toml"]
    staying += ["myenv/pyvenv.cfg", "myenv/lib/x.py", "vendor/.git/config", "node_modules/x.js", "../unrelated.txt"]
    for name, text in (travelling | {f"evals/{name}": "x" for name in staying}).items():
        project.write(name, text)
    project.write("evals/account.json", "-----BEGIN " + "PRIVATE KEY-----\\n" + "A" * 40)
    (project.root / "evals/link.txt").symlink_to(project.root / "evals/.env")
    project.write(".gitignore", "local.toml")
    subprocess.run(["git", "init", "-q"], check=True)

    project.sandbox("eval", "evals", "-n", 1, "--dask", cluster.address, "--out", "run", code=0)

    arrived = {name for name in trials(project.root / "run")[0]["output"] if not name.endswith(".pyc")}
    assert arrived == {*travelling, "pyproject.toml"}, json.dumps(sorted(arrived))
    project.write("fixtures/.env", "x")
    assert "fixtures" in project.sandbox("eval", "evals", "--dask", cluster.address, code=2).stderr


@pytest.mark.parametrize("command", [("record",), ("eval", "--live")])
def test_what_needs_turns_on_the_backend_is_refused_with_the_reason(project, running_cluster, command):
    project.write("suite.py", SHOP, SEEDED)
    refusal = project.sandbox(*command, "suite.py", "--dask", running_cluster.address, code=2).stderr
    assert "take turns on the backend" in refusal
    assert not (project.root / "cassettes").exists()


def test_a_malformed_address_gets_one_message(project):
    project.write("suite.py", SHOP, 'suite = Suite("s", print, [Task("t", "Go.", [bool], state={})])')
    refusal = project.sandbox("eval", "suite.py", "--dask", "bogus://127.0.0.1", code=2).stderr
    assert "Cannot reach a Dask scheduler" in refusal and "Traceback" not in refusal


def test_variants_and_the_places_of_their_faults_are_the_same_on_a_cluster(project, cluster):
    project.write("evals/suite.py", SHOP, SEEDED)
    options = ("evals", "-n", 2, "--fault", "timeout")
    project.sandbox("record", *options, code=0)
    project.sandbox("eval", *options, "--out", "here", code=1)
    project.sandbox("eval", *options, "--dask", cluster.address, "--out", "there", code=1)

    for variant in ("variant-1", "variant-2"):
        # A traceback names the folder that the project was unpacked in.
        here, there = (
            [each | {"detail": ""} for each in trials(project.root / run / variant)] for run in ("here", "there")
        )
        assert there == here
    assert scores(project.root / "there")["variants"][1]["struck"] > 0
