"""Graders and the agent see this trial's wording wherever the recording echoes its own."""

import hashlib
import json
import os
import time
from html import escape
from pathlib import Path
from urllib.parse import quote

import pytest

from replaybox import CassetteMiss, Sandbox, Suite, Task, tool


@pytest.fixture
def tools(shop):
    return shop.tools(refund={"ignore": ["reason"]})


def test_answers_and_snapshots_echo_this_trials_value(cassette, shop, tools):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="it arrived broken")

    with shop.sandbox(cassette, "replay") as box:
        receipt = tools.refund("A100", reason='the "box" was crushed')

    assert receipt == {"amount": 42, "reason": 'the "box" was crushed', "text": 'Refunded A100: the "box" was crushed'}
    assert box.outcome["orders"]["A100"]["reason"] == box.outcome.writes[0].args["reason"] == 'the "box" was crushed'


@pytest.mark.parametrize("word", ["paid", "refunded"])
def test_a_field_that_merely_holds_the_same_word_is_left_alone(cassette, shop, tools, word):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason=word)

    with shop.sandbox(cassette, "replay") as box:
        tools.refund("A100", reason="late")

    assert box.outcome["orders"]["A100"] == {"status": "refunded", "reason": "late"}
    assert box.outcome["orders"]["A200"] == {"status": "paid"}


def test_text_that_was_there_before_the_write_is_no_echo(cassette, shop, tools):
    def reset():
        shop.reset()
        shop.orders["A200"] |= {"reason": "it arrived broken", "complaint": "I say it arrived broken!"}

    with shop.sandbox(cassette, "record", setup=reset):
        tools.refund("A100", reason="it arrived broken")
    with shop.sandbox(cassette, "replay", setup=reset) as box:
        tools.refund("A100", reason="too late")

    assert box.outcome["orders"]["A100"]["reason"] == "too late"
    assert box.outcome["orders"]["A200"] == box.outcome.initial["orders"]["A200"]


def test_what_one_wording_recorded_is_retold_for_a_third(cassette, shop, tools):
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="first wording")
    with shop.sandbox(cassette, "record"):
        tools.refund("A100", reason="second wording"), tools.refund("A200", reason="another order")
    assert shop.orders["A100"]["reason"] == "second wording"

    for wording in ("first wording", "second wording", "third wording"):
        with shop.sandbox(cassette, "replay") as box:
            tools.refund("A100", reason=wording), tools.refund("A200", reason="the other one")
        assert [box.outcome["orders"][id]["reason"] for id in ("A100", "A200")] == [wording, "the other one"]


def test_reusing_an_idempotency_key_still_counts(cassette, project):
    charges = {}

    @tool(ignore="key")
    def charge(amount, key):
        charges.setdefault(key, amount)
        return sum(charges.values())

    with Sandbox(cassette, mode="record", setup=charges.clear):
        assert [charge(5, "k1"), charge(5, "k1")] == [5, 5]
    with Sandbox(cassette, mode="replay"):
        assert [charge(5, "other"), charge(5, "other")] == [5, 5]
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        charge(5, "one"), charge(5, "two")


def test_an_ignored_mapping_is_echoed_whole(cassette):
    save = tool(lambda id, extra: {"id": id, "extra": extra}, name="save", ignore="extra")
    with Sandbox(cassette, mode="record"):
        save(1, {"trace": 1})
    with Sandbox(cassette, mode="replay"):
        assert save(1, {"span": [2]}) == {"id": 1, "extra": {"span": [2]}}


@pytest.mark.parametrize(
    ("text", "is_echo"),
    [
        ("Refunded: {}", True),
        ('{{"reason": "{}", "id": 1}}', True),
        ("refund(reason={}) is done", True),
        ("Status: {}", False),
        ('{{"status": "{}"}}', False),
        ("Goods that are {} are refunded", False),
    ],
)
def test_one_word_inside_text_is_an_echo_where_a_second_sample_shows_it(cassette, project, text, is_echo):
    refund = tool(lambda reason: text.format(reason if is_echo else "damaged"), name="refund", ignore="reason")
    with Sandbox(cassette, mode="record", setup=list):
        refund("damaged")
    with Sandbox(cassette, mode="replay"):
        assert refund("late") == text.format("late" if is_echo else "damaged")


def test_a_read_echoes_its_ignored_value_in_an_error(cassette, project):
    @tool(read_only=True, ignore="request")
    def look(request):
        raise ValueError(f"bad request {request}")

    for mode, request in [("record", "req-123-abc"), ("replay", "req-999-xyz")]:
        with Sandbox(cassette, mode=mode, setup=list), pytest.raises(ValueError, match=request):
            look(request)


def test_text_that_was_read_between_two_writes_is_no_echo(cassette, project):
    reasons = ["damaged in transit", "wrong size"]
    log_in, policy = tool(lambda: "ok", name="log_in"), tool(lambda: reasons, name="policy", read_only=True)
    refund = tool(lambda reason: "ok", name="refund", ignore="reason")
    for mode, reason in [("record", "damaged in transit"), ("replay", "changed my mind")]:
        with Sandbox(cassette, mode=mode, setup=list):
            log_in(), policy(), refund(reason)
            assert policy() == reasons


def test_one_echo_among_many_rows_is_found(cassette, project):
    def add(note):
        return [{"notes": ["é\n", note if number == 700 else "none"]} for number in range(1000)]

    with Sandbox(cassette, mode="record", setup=list):
        tool(add, ignore="note")('the "first" café\nwording')
    with Sandbox(cassette, mode="replay"):
        assert tool(add, ignore="note")("another") == add("another")


@pytest.mark.parametrize("read_only", [True, False])
def test_ignoring_an_argument_that_the_cassette_shows_to_matter_is_a_miss(cassette, project, read_only):
    def price(item):
        return {"pen": 2, "desk": 300}[item]

    for item in ("pen", "desk"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            tool(price, read_only=read_only)(item)
    with pytest.raises(CassetteMiss, match="two answers"), Sandbox(cassette, mode="replay"):
        tool(price, read_only=read_only, ignore="item")("desk")


@pytest.mark.parametrize(
    ("field", "fast", "slow"),
    [("status_code", 200, 404), ("code", "OK", "DENIED"), ("flight", "HAT001", "HAT002"), ("user_id", 7, 9)],
)
def test_a_difference_that_only_looks_generated_is_a_miss_too(cassette, project, field, fast, slow):
    def ship(speed):
        return {field: fast if speed == "fast" else slow}

    for speed in ("fast", "slow"):
        with Sandbox(cassette, mode="record", setup=lambda: None):
            tool(ship)(speed)
    with pytest.raises(CassetteMiss, match="two answers"), Sandbox(cassette, mode="replay"):
        tool(ship, ignore="speed")("slow")


def test_two_writes_that_were_recorded_in_the_same_words_each_get_their_own(cassette, project):
    order = {"notes": []}
    note = tool(lambda text: order["notes"].append(text), name="note", ignore="text")
    cancel = tool(lambda reason: {**order, "reason": reason, "log": f"Done: {reason}"}, name="cancel", ignore="reason")
    with Sandbox(cassette, mode="record", setup=order["notes"].clear):
        note("item came broken"), cancel("item came broken")
    with Sandbox(cassette, mode="replay"):
        note("they called us")
        assert cancel("wrong size") == {"notes": ["they called us"], "reason": "wrong size", "log": "Done: wrong size"}


OLD, NEW = "it arrived damaged", "the customer has changed their mind"
NEEDING_EVIDENCE = {
    "another name": lambda text: {"note": text},
    "longer text": lambda text: f"Noted: {text}. Thank you.",
    "JSON text": lambda text: json.dumps({"log": [f"A1 {text}"]}, indent=2),
    "a key": lambda text: {text: True},
    "its length": lambda text: {"reason": text, "size": len(text)},
    "its length in a sentence": lambda text: f"Saved {len(text)} characters",
    "its words": lambda text: {"words": len(text.split())},
    "fixed text that holds it": lambda text: f"Say that {OLD}, and we refund it.",
    "a fixed field that equals it": lambda text: {"status": OLD},
    "a fixed number that equals its length": lambda text: {"reason": text, "cents": len(OLD)},
    "an echo beside fixed text": lambda text: {"notes": [OLD, text]},
}
RESHAPING = {
    "upper case": lambda text: {"title": text.upper()},
    "a slug": lambda text: {"slug": text.replace(" ", "-")},
    "its start": lambda text: {"preview": text[:10]},
    "a link": lambda text: {"link": f"/search?q={quote(text)}"},
    "a list of its words": lambda text: {"tags": text.split()},
    "a digest": lambda text: {"etag": hashlib.sha256(text.encode()).hexdigest()},
}


def test_a_count_of_lines_is_not_served_for_a_text_with_another(cassette, project):
    note = noting(lambda text: {"lines": len(text.splitlines())})
    with Sandbox(cassette, mode="record", setup=lambda: None):
        note("A1", "the box\nwas crushed\nand wet")

    with Sandbox(cassette, mode="replay"):
        assert note("A1", "too\nlate\nfor\nme") == {"lines": 4}


def noting(answer):
    return tool(lambda order, reason: answer(reason), name="note", ignore="reason")


@pytest.mark.parametrize("answer", (NEEDING_EVIDENCE | RESHAPING).values(), ids=NEEDING_EVIDENCE | RESHAPING)
def test_more_than_a_plain_echo_is_a_miss_with_one_recording(cassette, answer):
    with Sandbox(cassette, mode="record"):
        noting(answer)("A1", OLD)
    with Sandbox(cassette, mode="replay"):
        assert noting(answer)("A1", OLD) == answer(OLD)
    with pytest.raises(CassetteMiss, match="`sandbox record` adds it"), Sandbox(cassette, mode="replay"):
        noting(answer)("A1", NEW)


@pytest.mark.parametrize("answer", NEEDING_EVIDENCE.values(), ids=NEEDING_EVIDENCE)
@pytest.mark.parametrize("is_older", [False, True], ids=["first recording", "older cassette"])
def test_with_a_setup_recording_takes_the_second_sample_once_and_says_so(cassette, project, caplog, answer, is_older):
    for setup in (None if is_older else list, list, list):
        with Sandbox(cassette, mode="record", setup=setup):
            noting(answer)("A1", OLD)
    assert caplog.text.count("second sample with a made-up `reason` of note") == 1
    with Sandbox(cassette, mode="replay"):
        assert noting(answer)("A1", NEW) == answer(NEW)


@pytest.mark.parametrize(
    "answer",
    [*RESHAPING.values(), lambda text: {"reason": text, "etag": len(text) * 7}],
    ids=[*RESHAPING, "a figure beside an echo"],
)
def test_samples_that_contradict_the_option_name_the_field_and_only_the_same_value_is_served(
    cassette, project, caplog, answer
):
    field = list(answer(OLD))[-1]
    with Sandbox(cassette, mode="record", setup=list):
        noting(answer)("A1", OLD)
    assert f"`result.{field}` in note(" in caplog.text
    with Sandbox(cassette, mode="replay"):
        assert noting(answer)("A1", OLD) == answer(OLD)
    with pytest.raises(CassetteMiss, match=f"{field}.*out of `ignore`".replace(".*", r"[\s\S]*")):
        with Sandbox(cassette, mode="replay"):
            noting(answer)("A1", NEW)


@pytest.mark.parametrize(
    "answer",
    [lambda text: "ok", lambda text: {"id": 7, "reason": text}, lambda text: json.dumps({"reason": text}, indent=3)],
    ids=["no trace", "its own name", "its own name in JSON text"],
)
def test_a_plain_echo_or_no_trace_needs_no_second_recording(cassette, answer):
    for mode, reason in [("record", OLD), ("replay", 'a "quoted" word')]:
        with Sandbox(cassette, mode=mode):
            assert noting(answer)("A1", reason) == answer(reason)


@pytest.mark.parametrize("empty", ["", None])
@pytest.mark.parametrize(
    "row", [lambda text: {"body": text}, lambda text: {"description": text} if text else {}], ids=["kept", "left out"]
)
def test_an_empty_recorded_value_is_filled_in_only_on_evidence(cassette, project, empty, row):
    mail = []
    invite = tool(lambda description: mail.append(row(description)), name="invite", ignore="description")
    hooks = {"snapshot": lambda: {"mail": mail}}
    with Sandbox(cassette, mode="record", **hooks):
        invite(empty)
    with pytest.raises(CassetteMiss, match="is empty"), Sandbox(cassette, mode="replay", **hooks):
        invite(OLD)
    for mode, text in [("record", OLD), ("replay", NEW), ("replay", empty)]:
        with Sandbox(cassette, mode=mode, setup=mail.clear, **hooks) as box:
            invite(text)
        assert box.outcome["mail"] == [row(text)]


def test_evidence_from_another_tasks_cassette_counts(shop):
    note, words = noting(lambda text: f"Noted: {text}"), {"A1": OLD, "A2": "wrong size"}

    def agent(trial):
        return note(trial.task.id, words[trial.task.id]) == f"Noted: {words[trial.task.id]}"

    suite = Suite("s", agent, [Task(id, "", lambda outcome: outcome.output) for id in words], cassettes=shop.cassettes)
    suite.run("record", trials=1)
    words.update(A1=NEW, A2=NEW)
    assert suite.run("replay", trials=1).passed == 2


def test_a_large_suite_takes_one_sample_and_looks_at_no_more_files_for_each_task(project, monkeypatch):
    note, stat, looks = noting("Noted: {}".format), os.stat, []
    monkeypatch.setattr(os, "stat", lambda *args, **kwargs: looks.append(args) or stat(*args, **kwargs))

    def looks_for_each(count):
        tasks = [Task(f"t{number}", "", lambda outcome: outcome.output == f"Noted: {OLD}") for number in range(count)]
        folder = Path(str(count)).resolve()
        suite = Suite("s", lambda trial: note("A1", OLD), tasks, setup=lambda task: None, cassettes=folder)
        looks.clear()
        assert suite.run("record", trials=1).passed == count
        assert sum(path.read_text().count("Second sample no") > 0 for path in folder.rglob("*.jsonl")) == 1
        return len(looks) / count

    assert looks_for_each(60) < 1.5 * looks_for_each(6)


@pytest.mark.parametrize("answer", RESHAPING.values(), ids=RESHAPING)
def test_a_reshaped_value_is_noticed_among_hundreds_of_writes(cassette, answer):
    note = noting(lambda text: answer(text) if text in (OLD, NEW) else "ok")
    others = [f"{number} is the number of this note, {number}" for number in range(110)]
    with Sandbox(cassette, mode="record"):
        for text in [OLD, *others]:
            note(text[:3] if text in others else "A1", text)
    with pytest.raises(CassetteMiss, match="`reason` of note"), Sandbox(cassette, mode="replay"):
        note("A1", NEW)


@pytest.mark.parametrize("answer", [lambda count: {"count": count}, "You have {} notes".format])
def test_a_counter_that_twice_equals_the_length_of_a_text_is_not_taken_for_it(cassette, project, answer):
    notes = []
    note = noting(lambda text: notes.append(text) or answer(len(notes)))
    with Sandbox(cassette, mode="record", setup=notes.clear):
        for order, text in zip("ABCDE", ["not wanted", "too late", "too small", "torn", "stain"], strict=True):
            note(order, text)

    with Sandbox(cassette, mode="replay"):
        assert [note(order, f"{NEW} {order}") for order in "ABCDE"] == [answer(count) for count in range(1, 6)]


def test_a_second_sample_leaves_the_backend_as_the_trial_did_and_makes_up_no_address(cassette, project):
    sent = []
    send = tool(lambda to, text: sent.append((to, text)) or f"{to}: {text}", name="send", ignore=["to", "text"])
    with Sandbox(cassette, mode="record", setup=list):
        send("a@example.com", OLD)
    assert {to for to, _ in sent} == {"a@example.com"} and len({text for _, text in sent}) == 2
    assert sent[-1] == ("a@example.com", OLD)


def test_a_made_up_value_that_the_backend_refuses_is_no_evidence(cassette, project, caplog):
    note = noting(lambda text: f"Noted: {['late', 'lost'][['late', 'lost'].index(text)]}")
    for reason in ("late", "lost"):
        with Sandbox(cassette, mode="record", setup=list):
            assert note("A1", reason) == f"Noted: {reason}"
    assert "refused a made-up value" in caplog.text and "Second sample" not in cassette.read_text()


@pytest.mark.parametrize(
    ("answer", "recorded", "given"),
    [
        (lambda text: {"preview": text[:80]}, OLD, "word " * 30),
        (lambda text: f"<p>{escape(text)}</p>", OLD, "nuts & bolts"),
        (lambda text: f"/search?q={quote(text)}", "damaged", NEW),
        (lambda text: {"topic": text.split()[0]}, "damaged", NEW),
    ],
    ids=["cut short", "markup", "a link", "its first word"],
)
def test_what_only_looks_like_an_echo_for_the_recorded_value_is_not_served(cassette, project, answer, recorded, given):
    with Sandbox(cassette, mode="record", setup=list):
        noting(answer)("A1", recorded)
    with pytest.raises(CassetteMiss, match="`reason` of note"), Sandbox(cassette, mode="replay"):
        noting(answer)("A1", given)


def test_two_words_in_a_link_show_nothing_about_a_space(cassette):
    note = noting(lambda text: f"/search?q={quote(text)}")
    with Sandbox(cassette, mode="record"):
        note("A1", "damaged"), note("A2", "late")
    with Sandbox(cassette, mode="replay"):
        assert note("A1", "lost") == "/search?q=lost"
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        note("A1", NEW)


@pytest.mark.parametrize("answer", ["ok".format, "Noted: {}".format, lambda text: {"reason": text}])
def test_a_reworded_write_costs_no_more_in_a_long_trial(project, answer):
    def seconds_for_each(count):
        for mode, reason in [("record", OLD), ("replay", NEW)]:
            note, start = noting(answer), time.process_time()
            with Sandbox(f"{count}.jsonl", mode=mode):
                for order in range(count):
                    assert note(order, f"{reason} {order}") == answer(f"{reason} {order}")
        return (time.process_time() - start) / count

    assert seconds_for_each(600) < 4 * seconds_for_each(50)


@pytest.mark.parametrize("size", [len, lambda text: len(text.encode())])
def test_ascii_samples_do_not_tell_characters_from_bytes(cassette, size):
    save = tool(lambda text: f"Size: {size(text)}", name="save", ignore=["text"])
    with Sandbox(cassette, mode="record", setup=lambda: None):
        save("it arrived broken")

    with Sandbox(cassette, mode="replay"):
        assert save("wrong size") == "Size: 10"
    with pytest.raises(CassetteMiss), Sandbox(cassette, mode="replay"):
        save("Größe falsch")

    with Sandbox(cassette, mode="record", setup=lambda: None):
        assert save("Größe falsch") == f"Size: {size('Größe falsch')}"
    with Sandbox(cassette, mode="replay"):
        assert save("zu spät") == f"Size: {size('zu spät')}"


def test_an_echo_in_the_text_of_json_dumps_is_escaped_as_it_would_be(cassette):
    save = tool(lambda text: json.dumps({"text": text}), name="save", ignore=["text"])
    with Sandbox(cassette, mode="record"):
        save("it arrived broken")
    with Sandbox(cassette, mode="replay"):
        assert save("zu spät") == json.dumps({"text": "zu spät"})
