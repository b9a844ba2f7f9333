"""Tasks written as data."""

import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from replaybox import SandboxError, Suite, Task, current_trial, graders, load_tasks, tool
from replaybox._cli.group import sandbox

SCHEMA = Path(__file__).parents[2] / "docs" / "tasks.schema.json"
TASKS = [
    {
        "id": "007",
        "prompt": 'Refund "A100", café; please',
        "graders": [{"never": "delete"}, {"at_most": [1, "refund"]}],
        "kind": "critical",
        "tags": ["money", "eu"],
        "trials": 4,
        "clock": "2024-01-01",
        "state": {"due": "2024-01-01", "total": 42},
    },
    {"id": "late", "prompt": "Where is it?\nIt is late.", "graders": [{"answer_contains": "sorry"}]},
]
CSV = """id,prompt,graders,kind,tags,trials,clock,state
007,"Refund ""A100"", café; please","[{never: delete}, {at_most: [1, refund]}]",critical,"money, eu",4,2024-01-01,\
"{""due"": ""2024-01-01"", ""total"": 42}"
late,"Where is it?
It is late.",answer_contains: sorry,,,,,
"""
FILES = {
    "tasks.yaml": yaml.safe_dump(TASKS, allow_unicode=True),
    "tasks.json": json.dumps({"tasks": TASKS}, indent="\t"),
    "tasks.jsonl": "".join(json.dumps(task) + "\n" for task in TASKS),
    "tasks.csv": CSV,
}
EVERY_FORM = """
$schema: tasks.schema.json
x-refund: &refund {tool: refund, args: {order_id: A100}}
defaults:
  prompt: Refund A100.
  state: {orders: {A100: {status: paid, total: 42}}, log: [1, 2]}
tasks:
  - id: all-pass
    graders:
      - equals: [orders.A100.status, refunded]
      - equals: {path: orders.A100.total, value: 42}
      - subset: {orders: {A100: {status: refunded}}}
      - subset: {expected: {status: refunded}, path: orders.A100}
      - close_to: [orders.A100.total, 41.9, 0.2]
      - only_changed: orders.*.status
      - no_duplicates: log
      - answer_contains: [refunded, 42.50]
      - answer_contains: {texts: Refunded, match_case: true}
      - answer_matches: '\\d+'
      - never: {tool: refund, args: {order_id: B200}}
      - at_most: {<<: *refund, n: 1}
      - only_writes: *refund
      - expected_writes: [*refund]
      - any_of: [{never: refund}, {all_of: [{not: {never: refund}}]}]
  - {id: guard-fails, graders: {never: *refund}}
  - {id: state-fails, graders: only_changed}
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(name, text, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_tasks(path, **options)

    return write_and_load


def facts(tasks):
    return [
        (t.id, t.prompt, [g.__name__ for g in t.graders], t.kind, sorted(t.tags), t.trials, t.clock, t.state or {})
        for t in tasks
    ]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n"])
def test_every_format_gives_the_tasks_that_python_would(load, name, saved):
    built = [[graders.never("delete"), graders.at_most(1, "refund")], [graders.answer_contains("sorry")]]
    expected = [Task(**task | {"graders": own}) for task, own in zip(TASKS, built, strict=True)]
    assert facts(load(name, saved(FILES[name]))) == facts(expected)


@pytest.mark.parametrize(
    "text",
    [
        "id;prompt;graders\na;Hi, there;never: x\n",
        "sep=;\nid;prompt;graders\na;Hi, there;never: x\n",
        "id\tprompt\tgraders\na\tHi, there\tnever: x",
        ' ID , Prompt ,GRADERS\n a , "Hi, there", never: x \n',
        'Our "tasks, May\n,,\n\nid,prompt,graders,,\n,,,,\n\na,"Hi, there",never: x,,\n,,\n',
        '"id","prompt","graders"\r"a","Hi, there","never: x"\r"id","prompt","graders"\r',
    ],
)
def test_a_table_as_people_save_it_gives_the_same_task(load, text):
    assert facts(load("t.csv", text)) == facts(load("t.yaml", "{id: a, prompt: 'Hi, there', graders: {never: x}}"))


def test_ids_dates_and_words_stay_as_typed(load):
    [task] = load(
        "t.yaml",
        "- id: 1.10\n  prompt: true\n  tags: [2024, no]\n  graders: only_writes\n  state:\n"
        "    {a: no, b: 007, c: 2024-01-01, d: 12:30, e: 1e3, f: 0x1F, on: 7, 8: -1.5, i: true, j: null, k: '7'}\n",
    )
    assert (task.id, task.prompt, sorted(task.tags)) == ("1.10", "true", ["2024", "no"])
    assert task.state == {
        "a": "no",
        "b": "007",
        "c": "2024-01-01",
        "d": "12:30",
        "e": "1e3",
        "f": "0x1F",
        "on": 7,
        "8": -1.5,
        "i": True,
        "j": None,
        "k": "7",
    }


def test_spaces_around_a_name_are_dropped(load):
    [task] = load("t.json", '{"id": " a ", "prompt": " b ", "tags": [" c"], "graders": {"never": "refund "}}')
    assert (task.id, task.prompt, task.tags, task.graders[0].__name__) == ("a", " b ", ("c",), "never(refund)")


def test_dotted_columns_fill_state_and_metadata_and_graders_can_come_from_python(load):
    text = "id,prompt,State.order.ID,metadata.due\na,Hi,007,01/02/2024\n"
    [task] = load("t.csv", text, graders=[graders.never("x")])
    assert (task.state, task.metadata, len(task.graders)) == ({"order": {"ID": "007"}}, {"due": "01/02/2024"}, 1)


def test_a_folder_of_files_is_found_beside_the_task_file(load, tmp_path):
    (tmp_path / "start").mkdir()
    [task] = load("t.yaml", "{id: a, prompt: b, graders: only_writes, files: start}")
    assert Path(task.files) == tmp_path / "start"


def test_ready_graders_named_as_data_grade_real_trials(load, tmp_path):
    @tool(always_run=True, name="refund")
    def refund(order_id):
        current_trial().state["orders"][order_id]["status"] = "refunded"

    def agent(trial):
        refund("A100")
        return "Refunded 42.50"

    suite = Suite("data", agent, load("t.yaml", EVERY_FORM), cassettes=tmp_path)
    run = suite.run(mode="record", trials=1, out=tmp_path / "run")
    assert [(task.id, task.passed, task.failed) for task in run.tasks] == [
        ("all-pass", 1, 0),
        ("guard-fails", 0, 1),
        ("state-fails", 0, 1),
    ]


def test_own_graders_come_from_the_module_beside_each_file(load, tmp_path):
    found = []
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "task_checks.py").write_text(
            f"def plain(outcome): return {folder!r}\ndef says(text): return lambda outcome: text\n"
            "def model(prompt): return ''\n"
        )
        text = "[task_checks:plain, task_checks.plain, {'task_checks:says': hi}, judge: [Polite, task_checks:model]]"
        [task] = load(f"{folder}/t.yaml", f"id: a\nprompt: b\ngraders: {text}")
        found.append([grader(None) for grader in task.graders[:3]])
        assert task.graders[3].slow
    assert found == [["one", "one", "hi"], ["two", "two", "hi"]]


def test_a_relative_path_is_also_looked_for_beside_the_suite(tmp_path):
    (tmp_path / "evals").mkdir()
    (tmp_path / "evals" / "tasks.csv").write_text("id,prompt,graders\na,Hi,suite:fine\n")
    (tmp_path / "evals" / "suite.py").write_text(
        "from replaybox import load_tasks\ndef fine(outcome): ...\nprint(load_tasks('tasks.csv')[0].graders[0] is fine)"
    )
    assert subprocess.check_output([sys.executable, "evals/suite.py"], cwd=tmp_path, text=True) == "True\n"


GOOD = "- id: a\n  prompt: b\n  graders:\n    - never: x\n"


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("t.yaml", GOOD + "  tagz: [x]\n", 5, "unknown key 'tagz'. Did you mean 'tags'?"),
        ("t.yaml", "taks: []\n", 1, "Did you mean 'tasks'?"),
        ("t.yaml", GOOD + "    - at_mots: [1, x]\n", 5, "Did you mean 'at_most'?"),
        ("t.yaml", GOOD + "    - at_most: {n: 1, tol: x}\n", 5, "Did you mean 'tool'?"),
        ("t.yaml", GOOD + "    - at_most: 1\n", 5, "at_most needs `tool`"),
        ("t.yaml", GOOD + "    - never: [x, y]\n", 5, "`args` is a mapping"),
        ("t.yaml", GOOD + "    - answer_matches: (\n", 5, "not a regular expression"),
        ("t.yaml", GOOD + "    - expected_writes: {expected: [x], others: no}\n", 5, "true or false"),
        ("t.yaml", GOOD + "    - no_such_module:f\n", 5, "cannot import 'no_such_module'"),
        ("t.yaml", GOOD + "    - os:getcwd: []\n", 5, "standard library"),
        ("t.yaml", GOOD + "  kind: critcal\n", 5, "Did you mean 'critical'?"),
        ("t.yaml", GOOD + "  trials: 1,000\n", 5, "whole number"),
        ("t.yaml", GOOD + "  clock: 01/02/2024\n", 5, "clock"),
        ("t.yaml", GOOD + "  prompt: c\n", 5, "'prompt' is already given on line 2"),
        ("t.yaml", GOOD + GOOD, 5, "the id 'a' is already used on line 1"),
        ("t.yaml", GOOD + "- id: b\n  prompt: c\n", 5, "grader"),
        ("t.yaml", GOOD + "- id: b\n  prompt: Note: this\n", 6, "not valid YAML"),
        ("t.yaml", GOOD + "  state: !!python/object/apply:os.getcwd []\n", 5, "not supported"),
        ("t.yaml", GOOD + "  state: &loop {a: *loop}\n", 5, "no complete anchor"),
        ("t.yaml", GOOD.encode() + b"  tags: caf\xe9\n", 5, "Save the file as UTF-8"),
        ("t.json", '[{"id": "a",\n "id": "b"}]', 2, "already given on line 1"),
        ("t.json", '[{"id": "a",\n "promt": "b"}]', 2, "Did you mean 'prompt'?"),
        ("t.json", '[{"id": "a"},\n{]', 2, "not valid JSON"),
        ("t.jsonl", '[\n{"id": "a"}\n]', 1, "the ending .json"),
        ("t.csv", "```csv\nid,prompt\n```", 1, "Markdown fence"),
        ("t.jsonl", '\n\n{"id": "a"}\n', 3, "has no prompt"),
        ("t.csv", "Title\nid,prompt,tagz\na,b,\n", 2, "Did you mean 'tags'?"),
        ("t.csv", "Title\nid,promt\na,b\n", 2, "Is 'promt' meant to be 'prompt'?"),
        ("t.csv", "id,prompt,Prompt\n", 1, "two columns are named 'prompt'"),
        ("t.csv", 'id,prompt\na,"b\nc"\nd,Hi, there\n', 4, "double quotes"),
        ("t.csv", 'id,prompt\na,"open\nb,c\n', 2, "cannot read this row"),
        ("t.csv", "id,prompt,graders\n\na,b,nevr: x\n", 3, "Did you mean 'never'?"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(load, name, text, line, message):
    with pytest.raises(SandboxError, match=rf"(?s){name}, line {line}: .*{re.escape(message)}"):
        load(name, text)


def test_a_missing_empty_or_foreign_file_is_an_error(load, tmp_path):
    with pytest.raises(SandboxError, match="Cannot read"):
        load_tasks(tmp_path / "absent.yaml")
    with pytest.raises(SandboxError, match="holds no tasks"):
        load("t.yaml", "# Nothing yet.\n")
    with pytest.raises(SandboxError, match=r"ends in one of .*\.csv"):
        load("t.xlsx", "")


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.yaml", BOMB, "aliases expand"),
        ("t.yaml", "[" * 1_000_000, "nest"),
        ("t.yaml", f"defaults: {{tags: [{'a,' * 5000}]}}\ntasks: [{'a,' * 5000}]", "copied into every task"),
        ("t.json", "[" * 1_000_000, "nest"),
        ("t.json", "[" + "9" * 100_000 + "]", "too long"),
        ("t.csv", " " * 10_000_001, "larger than 10 MB"),
    ],
    ids=["aliases", "deep YAML", "defaults", "deep JSON", "long number", "large"],
)
def test_an_oversized_file_is_refused_quickly(load, name, text, message):
    load("warm.yaml", GOOD)
    started = time.process_time()
    with pytest.raises(SandboxError, match=message):
        load(name, text)
    assert time.process_time() - started < 1


@pytest.mark.parametrize(("name", "text"), [*FILES.items(), ("t.yaml", EVERY_FORM)], ids=[*FILES, "every form"])
def test_a_damaged_file_loads_or_raises_only_sandbox_error(load, name, text):
    chance = random.Random(7)
    pieces = [*"[]{}:,;\"'\n\t-*&!|#%\0\\", "null", "<<: ", "1e999", "\\ud800", "---\n", "files: ", "[[]]", "{}", "-1"]
    words = re.findall(r"\w+|\W", text)
    loaded = 0
    for _ in range(500):
        damaged = list(words)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randint(0, 3)] = [chance.choice(chance.choice([pieces, words]))]
        try:
            loaded += bool(load(name, "".join(damaged)))
        except SandboxError as error:
            assert name in str(error)
    assert 0 < loaded < 500


def test_the_published_schema_is_the_one_the_command_prints():
    assert CliRunner().invoke(sandbox, ["schema"]).output == SCHEMA.read_text()


def test_the_schema_accepts_what_loads_and_flags_misspellings():
    schema = json.loads(SCHEMA.read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    valid = jsonschema.Draft202012Validator(schema).is_valid

    assert valid(TASKS) and valid(yaml.safe_load(EVERY_FORM))
    for slip in [{"tagz": []}, {"kind": "critcal"}, {"graders": [{"nevr": "x"}]}, {"graders": {"never": {"tol": "x"}}}]:
        assert not valid([TASKS[0] | slip])


@pytest.mark.parametrize(
    ("grader", "cause"),
    [
        ("answer_contains: Café order #12 shipped", "'#12' would start a comment"),
        ("never: refund, cancel", "not one tool's name"),
        ("never: refund(order_id=1)", "not one tool's name"),
        ("answer_matches: ''", "matches every answer"),
    ],
)
def test_a_grader_that_would_check_less_than_it_says_is_refused(project, grader, cause):
    as_yaml = project.write("tasks.yaml", f"id: a  # 1 comment\nprompt: 'Go.' #2\ngraders:\n  {grader}\n")
    as_csv = project.write("tasks.csv", f"id;prompt;graders\na;Go.;{grader}\n")
    for path, line in ((as_yaml, 4), (as_csv, 2)):
        with pytest.raises(SandboxError, match=f"line {line}: .*{cause}"):
            load_tasks(path)


def test_extra_columns_are_kept_as_metadata(load):
    header = "id,prompt,graders,Notes,Status,Title,Ticket URL,No.,metadata"
    first, second = load("t.csv", f"{header}\na,p,never: x,see: this,open,T,u,007,owner: me\nb,p,never: x")

    notes = {"notes": "see: this", "status": "open", "title": "T", "ticket_url": "u", "no.": "007", "owner": "me"}
    assert (first.metadata, second.metadata) == (notes, {})


@pytest.mark.parametrize(
    ("column", "meant"),
    [("Grader", "graders"), ("knid", "kind"), ("tag", "tags"), ("trails", "trials"), ("stat.user", "state")],
)
def test_a_near_miss_of_a_key_is_not_taken_for_a_note(load, column, meant):
    with pytest.raises(SandboxError, match=rf"line 1: .* Did you mean '{meant}'\? .* 'metadata.{column.lower()}'"):
        load("t.csv", f"id,prompt,graders,{column}\na,p,never: x,1")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((each, "2024-05-01") for each in ("2024/05/01", "2024.5.1", "1 May 2024", "May 1st, 2024", "01-MAY-2024")),
        *((each, "2024-08-13") for each in ("13/08/2024", "8/13/2024", "13.08.2024", "13 August 2024")),
        ("05/05/2024", "2024-05-05"),
        *(
            (each, "2024-09-01")
            for each in ("Sunday, September 1, 2024", "1 Sept 2024", "2024年9月1日", "Sun 1/9/2024")
        ),
        ("2024/05/01 9:30", "2024-05-01T09:30"),
        ("2024/05/01T09:30:00Z", "2024-05-01T09:30Z"),
        ("5/13/2024 12:05:09 AM", "2024-05-13T00:05:09"),
        ("1 May 2024, 21:30 +02:00", "2024-05-01T21:30+02:00"),
        ("2024-05-01 09:30:00 UTC", "2024-05-01T09:30Z"),
    ],
)
def test_a_date_with_one_reading_is_accepted(load, written, meant):
    [task] = load("t.csv", f'id,prompt,graders,clock\na,p,never: x,"{written}"')

    assert task.clock.isoformat() == Task("a", "p", bool, clock=meant).clock.isoformat()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("01/05/2024", "could be 2024-01-05 or 2024-05-01"),
        ("1.5.2024 9:30", "could be 2024-01-05 or 2024-05-01"),
        *((each, "is not a date") for each in ("1 May 24", "May 2024", "45413", "2024/13/01", "31 April 2024")),
        *((each, "is not a date") for each in ("1 May 2024 9:30 CST", "Monday 1 May 2024")),
    ],
)
def test_a_date_is_never_guessed(load, written, message):
    with pytest.raises(SandboxError, match=f"line 2: the clock '{written}' {message}"):
        load("t.csv", f"id,prompt,graders,clock\na,p,never: x,{written}")


def test_the_row_numbers_that_pandas_writes_are_skipped(load):
    [task] = load("t.csv", ",id,prompt,graders\n0,a,p,never: x")

    assert (task.id, task.metadata) == ("a", {})
