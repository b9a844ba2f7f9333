import random
import shutil
from functools import partial

import pytest
from support.reported_runs import command
from support.upkeep_suites import until_done

from replaybox import Task, graders, tool


def test_a_cassette_with_no_task_is_listed_and_deleted_only_with_write(upkeep, tools):
    upkeep.record(lambda: tools.look("a"))
    shutil.copy(upkeep.cassette, upkeep.folder / "gone.jsonl")
    (upkeep.folder / "notes.jsonl").write_text('{"mine": true}\n')
    before = {path: path.read_bytes() for path in upkeep.folder.iterdir()}
    assert "gone.jsonl" in upkeep.command("prune", code=0)
    assert {path: path.read_bytes() for path in upkeep.folder.iterdir()} == before
    upkeep.command("prune", "--write", code=0)
    del before[upkeep.folder / "gone.jsonl"]
    assert {path: path.read_bytes() for path in upkeep.folder.iterdir()} == before


def test_calls_that_none_of_the_runs_used_are_listed_and_deleted_only_with_write(upkeep, tools):
    paths = [lambda: tools.look("a")["left"], lambda: tools.take("a")["left"], lambda: tools.take("b")["left"]]
    upkeep.record(*paths)
    runs = [word for path in paths[:2] for word in ("--run", upkeep.play("replay", path).run)]
    before = upkeep.cassette.read_bytes()
    output = upkeep.command("prune", *runs, code=0)
    assert "take(item='b'" in output and "item='a'" not in output and upkeep.cassette.read_bytes() == before
    upkeep.command("prune", *runs, "--write", code=0)
    assert list(map(upkeep.replay, paths)) == [10, 9, "miss"]
    assert "Nothing to prune" in upkeep.command("prune", *runs, code=0)


def test_a_call_that_is_unused_in_several_states_is_listed_once(upkeep, tools):
    upkeep.record(lambda: (tools.look("a"), tools.take("a"), tools.look("a")))
    upkeep.play("replay", lambda: tools.take("a"))
    output = upkeep.command("prune", "last", code=0)
    assert " and 1 more: look(item='a')" in output and output.count("look(") == 1 and "2 unused lines" in output


def test_a_poll_keeps_the_later_answers_that_the_run_did_not_wait_for(upkeep, tools):
    upkeep.record(lambda: (until_done(tools.job), tools.take("a")))
    upkeep.play("replay", tools.job)
    assert "take(" in upkeep.command("prune", "--run", "last", "--write", code=0)
    assert upkeep.replay(lambda: until_done(tools.job)) == "fine"


def test_with_no_setup_a_pruned_write_is_still_never_made_again(upkeep, tools, store):
    upkeep.define()
    upkeep.record(lambda: (tools.look("b"), tools.take("a")))
    upkeep.play("replay", lambda: tools.look("b"))
    assert "Deleted 0 cassettes and 1 line" in upkeep.command("prune", "--run", "last", "--write", code=0)
    upkeep.record(lambda: tools.look("b"))
    assert upkeep.play("record", lambda: tools.take("a"), lambda: tools.look("a")).unresolved == 2
    assert store.writes == 1


def test_two_answers_that_a_new_scope_cannot_tell_apart_stay_a_miss(upkeep, store):
    look, take = tool(store.look, read_only=True), tool(store.take)
    upkeep.record(lambda: (look("a"), take("a"), look("a"), look("b")))
    run = upkeep.play("replay", lambda: (look("a"), take("a"))).run
    look, take = tool(store.look, read_only=True, scope="here"), tool(store.take, scope="there")
    assert "item='b'" in upkeep.command("prune", "--run", run, "--write", code=0)
    assert upkeep.replay(lambda: (take("a"), look("a"))) == "miss"


def test_text_that_was_there_before_a_write_is_still_not_taken_for_its_echo(upkeep, tools, store):
    upkeep.define(setup=store.reset)
    motto = tool(lambda: {"motto": "it arrived broken"}, name="motto", read_only=True)
    upkeep.record(lambda: (motto(), tools.take("a", "it arrived broken"), motto(), tools.look("b")))

    def path():
        return tools.take("a", "it came too late")["reason"], motto()["motto"]

    assert upkeep.replay(path) == ("it came too late", "it arrived broken")
    assert "look(" in upkeep.command("prune", "--run", "last", "--write", code=0)
    assert upkeep.replay(path) == ("it came too late", "it arrived broken")


@pytest.mark.parametrize("ending", ["miss", "crash", "never ran", "other task", "recorded again"])
def test_a_task_is_spared_unless_every_trial_of_it_finished(project, upkeep, tools, store, ending):
    upkeep.define(tasks=("t", "u"), setup=store.reset)
    upkeep.record(lambda: (tools.look("a"), tools.look("b")))
    last = {"miss": lambda: tools.take("a"), "crash": lambda: 1 / 0}.get(ending, lambda: tools.look("a"))
    upkeep.play("replay", lambda: tools.look("a"), last, tasks="u" if ending == "other task" else "t", out="run")
    if ending == "never ran":
        trials = project.root / "run/trials.jsonl"
        trials.write_text(trials.read_text().splitlines(keepends=True)[0])
    if ending == "recorded again":
        upkeep.record(lambda: tools.take("b"), fresh=True)
    before = upkeep.cassette.read_bytes()
    assert "Spared" in upkeep.command("prune", "--run", "run", "--write", code=0)
    assert upkeep.cassette.read_bytes() == before


def test_a_run_that_did_not_use_these_cassettes_is_refused(upkeep, tools):
    upkeep.record(lambda: tools.look("a"))
    upkeep.play("live", lambda: None)
    assert "live run" in upkeep.command("prune", "--run", "last", "--write", code=2)
    upkeep.record(lambda: None, cassettes="elsewhere")
    assert "--cassettes" in upkeep.command("prune", "--run", "last", "--write", code=2)


@pytest.mark.parametrize("seed", range(6))
def test_after_pruning_or_updating_every_answer_is_true_or_a_miss(upkeep, tools, store, seed):
    dice = random.Random(seed)
    moves = [partial(tools.look, item) for item in "ab"] + [partial(until_done, tools.job)]
    moves += [partial(tools.take, item, f"because of {why}") for item in "ab" for why in ("rain", "snow")]
    paths = [partial(lambda some: [move() for move in some], dice.choices(moves, k=4)) for _ in range(12)]

    def truth(path):
        store.reset()
        return path()

    upkeep.record(*paths)
    upkeep.command("verify", code=0)
    run = upkeep.play("replay", *paths[8:]).run
    assert "Deleted" in upkeep.command("prune", "--run", run, "--write", code=0)
    assert list(map(upkeep.replay, paths[8:])) == list(map(truth, paths[8:]))
    assert all(upkeep.replay(path) in (truth(path), "miss") for path in paths[:8])
    upkeep.record(*paths)
    setattr(store, ("price", "fee")[seed % 2], 7)
    upkeep.command("verify", "--update", code=0)
    assert all(upkeep.replay(path) in (truth(path), "miss") for path in paths)
    upkeep.command("verify", code=0)


def test_a_cassette_that_only_a_given_run_knows_is_named_and_spared(upkeep, tools, store):
    upkeep.define(["t", "retired"], setup=store.reset)
    upkeep.record(lambda: tools.look("a"))
    upkeep.define(setup=store.reset)
    assert "but in a given run): retired" in upkeep.command("prune", "last", "--write", code=0)
    assert (upkeep.folder / "retired.jsonl").exists()


def test_reference_calls_that_only_a_regrade_made_are_kept(upkeep, tools):
    upkeep.record(lambda: tools.take("a"), lambda: tools.take("b"))
    upkeep.play("replay", lambda: tools.take("a"))
    upkeep.suite.tasks = (Task("t", "Go.", [graders.same_state_as([("take", {"item": "b"})])]),)
    command("regrade", "last", "--suite", "suite_under_upkeep:suite", code=1)
    assert "Nothing to prune" in upkeep.command("prune", "last", code=0)
