import re
import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_model import Reply, ScriptedModel
from support.http_backend import Backend
from support.model_clients import HELLO, gpt
from support.reported_runs import BAD, GOOD, HOSTILE_NAME, Planner, add, command, hostile_run, mixed_run, search

from replaybox import Suite, Task, tool

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH: install the `chromium` package")


FIND_CLIPPED = """() => [...document.querySelectorAll("body, body *")]
  .filter((each) => each.checkVisibility() && !each.closest("svg"))
  .filter((each) => {
    const { left, right } = each.getBoundingClientRect();
    const scrolls = getComputedStyle(each).overflowY !== "visible" && !each.matches("dialog, select, input");
    const isTall = scrolls && each.scrollHeight > each.clientHeight + 1;
    const isWide = each.clientWidth && !each.matches("select") && each.scrollWidth > each.clientWidth + 1;
    return left < 0 || right > innerWidth || isWide || isTall;
  })
  .map((each) => each.outerHTML.slice(0, 80))"""


def write_page(name, agent, mode, *, settings=None, **options):
    suite = Suite(name, agent, [Task("t", "Hello", [lambda outcome: True])], **settings or {})
    suite.root = Path.cwd()
    suite.run(mode, **{"trials": 2, "jobs": 1} | options)
    command("report", "last", "--html", f"{name}.html")


def write_http_page():
    @tool(read_only=True)
    def fetch(method, url, fields):
        return {"status": 200, "reason": "mine"}

    with Backend() as backend, ScriptedModel(lambda chat: Reply("Hi", input_tokens=1000, output_tokens=100)) as model:
        client = gpt(model)

        def agent(trial):
            client.chat.completions.create(model="gpt-4o", messages=HELLO)
            httpx.get(f"{backend.url}/gzip")
            httpx.post(f"{backend.url}/orders/A100?notify=1", json={"amount": 42})
            fetch("GET", "https://shop.example", {"a": 1})

        http = {"POST 127.0.0.1:*/orders/{id}": {"name": "refund", "ignore": ["note"]}}
        write_page("http", agent, "record", settings={"http": http, "setup": lambda task: backend.orders.clear()})


def write_variants_page():
    @tool(never_run=True, simulate=lambda state, to: "sent")
    def mail(to):
        raise AssertionError("it never runs")

    def agent(trial):
        return mail("Ann") if trial.index else None

    settings = {"params": {"model": "a"}, "snapshot": lambda task: {}, "setup": lambda task: None}
    params = {"model": ["a", "a-provider/" + "with-a-long-name-" * 4]}
    write_page("variants", agent, "record", settings=settings, out=Path("before"))
    write_page("variants", agent, "replay", settings=settings, params=params, faults=["timeout"])
    command("report", "last", "--html", "variants.html", "--baseline", "before")


def write_stale_page():
    @tool(read_only=True, name="price")
    def old():
        return 1

    write_page("stale", lambda trial: old(), "record")

    @tool(read_only=True, name="price")
    def new():
        return 2

    write_page("stale", lambda trial: new(), "replay")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Written before the browser starts, because Playwright keeps an event loop running in this thread."""
    root = tmp_path_factory.mktemp("pages")
    (root / "pyproject.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        baseline = Planner().run({"wobbly": [GOOD] * 8, "unsure": [GOOD] * 8, "dropped": [GOOD] * 8}).run
        mixed_run(out=Path("out"))
        command("report", "last", "--html", "mixed.html")
        command("report", "last", "--html", "compared.html", "--baseline", baseline)
        hostile_run(baseline=Planner().run({HOSTILE_NAME: [GOOD] * 2}, name=HOSTILE_NAME).run)
        command("report", "last", "--html", "hostile.html")
        Planner().run({"t": [[add("eggs", note="a"), add("x" * 900), "bad"], [add("eggs", note="b"), "ok"]]})
        command("report", "last", "--html", "long.html")
        a, b, c = search("a"), search("b"), search("c")
        Planner().run(
            {"order": [[a, b, c, "bad"], [b, c, a, "bad"], [a, a, b, c, "bad"]], "far": [[*[a] * 80, "bad"]]}, "live"
        )
        command("report", "last", "--html", "failures.html")
        Planner().run({f"t{n}": [BAD if n % 4 else GOOD] * 2 for n in range(40)}, "live", out=Path("monday"))
        Planner().run({f"t{n}": [GOOD if n % 4 else BAD] * 2 for n in range(40)}, "live")
        command("report", "last", "--html", "moved.html", "--baseline", "monday")
        write_http_page()
        write_variants_page()
        write_stale_page()
        Planner().run({f"t{n}": [GOOD] * 19 + [BAD] for n in range(500)}, "live")
        command("report", "last", "--html", "large.html")
    return root


@pytest.fixture(scope="module")
def browser(pages):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser, pages):
    """Opens a page, and afterwards checks that it raised no error and fetched nothing else."""
    problems, contexts = [], []

    def visit(name, fragment="", **options):
        address = (pages / f"{name}.html").as_uri()
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(address) or problems.append(request.url))
        page.goto(address + fragment)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


def row(page, task):
    return page.locator(f'.task[data-id="{task}"]')


def test_the_page_gives_the_verdict_and_a_grid_that_needs_no_colour(visit):
    page = visit("mixed")

    expect(page.locator("#gate")).to_contain_text("Gate failed: wobbly.")
    expect(page.locator("#gate")).to_contain_text("20 of 32 trials passed, 11 failed, 1 unresolved")
    expect(row(page, "wobbly").locator(".trials")).to_have_text("✓✕✓✕✓✓✕✓")
    expect(row(page, "unsure").locator(".trials")).to_have_text("✓✓✓✓✓✓✓?")
    expect(row(page, "wobbly")).to_contain_text("3 of 3 failures called add_task with due=None; 0 of 5 passes did")


def test_the_plot_draws_both_ends_of_the_range_inside_the_interval(visit):
    page = visit("mixed")

    def heights(selector, at=0):
        return [float(point.split(",")[1]) for point in page.locator(selector).nth(at).get_attribute("points").split()]

    zero, one = (float(page.locator("#plot line").nth(at).get_attribute("y1")) for at in (0, -1))
    low, high = ([(zero - y) / (zero - one) for y in heights("#plot .hat polyline", at)] for at in (0, 1))

    assert [low[0], high[0], low[7], high[7]] == pytest.approx([20 / 32, 21 / 32, 0.25, 0.5], abs=0.001)
    assert heights("#plot .band")[7] > heights("#plot .hat polyline")[7] > heights("#plot .band")[8]
    assert (zero - heights("#plot .at polyline")[7]) / (zero - one) == pytest.approx(0.75, abs=0.001)


def test_filters_narrow_the_grid_together(visit):
    page = visit("mixed")
    names = page.locator(".name:visible")

    page.get_by_label("Shape").select_option("unresolved")
    expect(names).to_have_text(["unsure"])
    page.get_by_label("Shape").select_option("")
    page.locator("#tag").select_option(label="money (2)")
    expect(names).to_have_text(["wobbly", "steady"])
    page.locator("#kind").select_option("critical")
    expect(names).to_have_text(["steady"])
    page.get_by_label("Find").fill("wob")
    expect(page.locator("#matching")).to_have_text("0 of 4 shown, 0 trials marked")


def test_a_failing_trial_opens_beside_a_passing_one(visit):
    page = visit("mixed")

    row(page, "wobbly").get_by_label("trial 3: failed").click()

    failing, passing = page.locator(".pane").all()
    assert failing.bounding_box()["y"] == passing.bounding_box()["y"]
    expect(failing.locator(".differs")).to_contain_text(["add_task(title='milk', due=None, note='')"])
    expect(passing.locator(".differs")).to_contain_text(["due='friday'"])
    expect(failing.locator(".badge.cassette")).to_have_count(2)
    for text in (
        "items.0: (absent) -> {'title': 'milk', 'due': None}",
        "good: it said bad",
        "sandbox repro out wobbly 3",
    ):
        expect(failing).to_contain_text(text)
    passing.get_by_role("combobox").select_option("1")
    expect(page.locator(".differs")).to_have_count(0)


def test_a_link_opens_an_unresolved_trial_with_its_miss(visit):
    pane = visit("mixed", "#task=unsure&trial=7").locator(".pane").first

    expect(pane.locator(".mark")).to_have_text("?")
    expect(pane.locator(".badge.miss")).to_be_visible()
    expect(pane).to_contain_text("no recording of add_task(title='something else'")
    expect(pane.locator(".command code")).to_have_text(re.compile(r"sandbox eval \S+ --resume out --record"))
    expect(pane).not_to_contain_text("sandbox repro")


def test_ignored_wording_is_not_marked_and_long_values_unfold(visit):
    marked = visit("long", "#task=t").locator(".differs")

    expect(marked).to_have_count(1)
    expect(marked).not_to_contain_text("x" * 900)
    marked.get_by_role("button").first.click()
    expect(marked).to_contain_text("x" * 900)


def test_the_keyboard_alone_reaches_a_trial_and_comes_back(visit):
    page = visit("mixed")
    page.get_by_label("Find").focus()

    for key in ("Tab", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".pane").first).to_contain_text("sandbox repro out unsure 1")
    page.keyboard.press("Escape")

    expect(page.locator("dialog")).to_be_hidden()
    expect(row(page, "unsure").get_by_label("trial 1: passed")).to_be_focused()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(visit, scheme):
    page = visit("mixed", color_scheme=scheme)

    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128")

    assert is_dark() == (scheme == "dark")
    page.locator("#theme").click()
    assert is_dark() != (scheme == "dark")


@pytest.mark.parametrize("width", [320, 1010])
@pytest.mark.parametrize("name", ["compared", "hostile", "long", "moved", "http", "variants", "stale"])
def test_nothing_is_clipped_on_a_narrow_screen(visit, name, width):
    page = visit(name, viewport={"width": width, "height": 700})
    for summary in page.locator("summary").all():
        summary.click()

    assert page.evaluate(FIND_CLIPPED) == []
    page.locator(".name").first.click()
    expect(page.locator(".pane").first).to_be_visible()
    assert page.evaluate(FIND_CLIPPED) == []


def marked(page):
    """The marked trials of each task that is shown."""
    return page.locator(".task:not([hidden])").evaluate_all("""(tasks) => Object.fromEntries(tasks.map((task) => [
      task.dataset.id, [...task.querySelectorAll(".mark")].flatMap((mark, at) => mark.matches(".found") ? [at] : [])
    ]))""")


def compared_trials(page):
    return [int(each.input_value()) for each in page.locator(".pane select").all()]


EVERY = list(range(8))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ADD_TASK(title='something", {"unsure": [7]}),
        ("added milk", {"wobbly": EVERY, "steady": EVERY, "stretch": EVERY, "unsure": EVERY[:7]}),
        ("good: it said", {"wobbly": [1, 3, 6], "stretch": EVERY}),
        ("'due': None}", {"wobbly": [1, 3, 6], "stretch": EVERY}),
        ("due dates", {"wobbly": EVERY}),
        ("0 of 5 passes", {"wobbly": EVERY}),
        ("stead", {"steady": EVERY}),
        ("a.*[", {}),
    ],
)
def test_find_searches_calls_answers_grades_changes_and_tasks_and_marks_the_trials(visit, text, expected):
    page = visit("mixed")

    page.get_by_label("Find").fill(text)

    assert marked(page) == expected


def test_what_was_found_opens_first_and_is_never_folded_away(visit):
    page = visit("long")
    page.get_by_label("Find").fill("xx', DUE")
    page.get_by_label("Find").press("Enter")
    page.locator(".name").click()
    expect(page.locator("mark")).to_have_text(["xx', due"])

    page = visit("mixed", "#find=friday")
    row(page, "wobbly").locator(".name").click()
    assert compared_trials(page) == [0, 1]


def test_verdict_source_and_find_must_hold_of_one_trial(visit):
    page = visit("mixed")

    page.get_by_label("Verdict").select_option("failed")
    assert marked(page) == {"wobbly": [1, 3, 6], "stretch": EVERY}
    page.get_by_label("Find").fill("friday")
    assert marked(page) == {}
    page.get_by_label("Find").fill("")
    page.get_by_label("Verdict").select_option("")
    page.get_by_label("Source").select_option(label="miss (1)")
    assert marked(page) == {"unsure": [7]}


def test_a_stale_trial_can_be_picked_by_its_cause_and_says_how_to_finish_it(visit):
    page = visit("stale")

    page.get_by_label("Verdict").select_option(label="unresolved: stale (2)")
    page.locator(".mark.found").first.click()

    expect(page.locator(".reason").first).to_contain_text("stale")
    expect(page.locator(".command").first).to_contain_text("--record")


def test_faults_simulators_and_variants_can_be_picked_and_linked(visit):
    page = visit("variants")

    page.get_by_label("Source").select_option("simulator")
    expect(page.locator(".name:visible + small")).to_have_text([re.compile(r"^model=\S+$")] * 2)
    page.locator(".mark.found").first.click()
    expect(page.locator(".facts").first).to_contain_text("rests on an unchecked simulator")
    page.go_back()
    page.get_by_label("Source").select_option("fault")
    page.locator("#only-variant").select_option("model=a fault=timeout")
    expect(page.locator("#matching")).to_have_text("1 of 4 shown, 1 trial marked")
    page.locator(".moved a").last.click()
    title = page.locator("#detail-title").text_content()
    page.reload()

    assert re.fullmatch(r"t, with model=a-provider\S+ fault=timeout", title)
    expect(page.locator("#detail-title")).to_have_text(title)
    expect(page.locator(".badge.fault")).to_have_text("fault timeout")
    expect(page.locator(".facts").first).to_contain_text("struck by the fault")


def test_back_closes_a_trial_and_keeps_the_filters(visit):
    page = visit("mixed")
    page.get_by_label("Shape").select_option("flaky")
    row(page, "wobbly").get_by_label("trial 3: failed").click()
    page.get_by_label("Trial to compare with").select_option("6")

    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()
    expect(page.locator(".name:visible")).to_have_text(["wobbly"])
    page.go_forward()
    expect(page.locator("dialog")).to_be_visible()
    assert compared_trials(page) == [3, 6]
    page.get_by_role("button", name="Close").click()
    expect(page).to_have_url(re.compile(r"html#shape=flaky$"))
    page.go_back()
    assert page.url == "about:blank"


def test_the_address_holds_every_filter_and_both_trials(visit):
    page = visit("mixed")
    chosen = {"shape": "flaky", "kind": "regression", "tag": "due dates", "verdict": "failed", "source": "cassette"}
    for name, value in chosen.items():
        page.locator(f"#{name}").select_option(value)
    page.get_by_label("Find").fill("due=None, n")
    row(page, "wobbly").get_by_label("trial 3: failed").click()
    page.get_by_label("Trial to compare with").select_option("6")

    copy = visit("mixed", "#" + page.url.partition("#")[2])

    assert compared_trials(copy) == [3, 6]
    copy.keyboard.press("Escape")
    expect(copy).to_have_url(re.compile(r"html#shape="))
    assert {name: copy.locator(f"#{name}").input_value() for name in chosen} == chosen
    assert marked(copy) == {"wobbly": [1, 3, 6]}


@pytest.mark.parametrize(
    ("fragment", "notice"),
    [
        ("#task=gone", "no task “gone”"),
        ("#task=wobbly&variant=other", "no task “wobbly” with other"),
        ("#task=wobbly&trial=8", "no trial “8” of wobbly, whose trials are 0 to 7"),
        ("#task=wobbly&trial=length", "no trial “length”"),
        ("#task=wobbly&trial=1&versus=-1", "no trial “-1”"),
        ("#tag=gone", "no tag “gone”"),
    ],
)
def test_a_link_to_what_is_not_there_says_so_and_opens_nothing(visit, fragment, notice):
    page = visit("mixed", "#task=steady")

    page.goto(page.url.partition("#")[0] + fragment)

    expect(page.get_by_role("alert")).to_contain_text(notice)
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("dialog")).to_be_hidden()


def test_a_long_trial_starts_with_why_it_failed(visit):
    pane = visit("failures", "#task=far", viewport={"width": 320, "height": 568}).locator(".pane")

    expect(pane.locator(".reason")).to_be_in_viewport()
    expect(pane.get_by_text("good: it said bad")).to_be_in_viewport()
    assert pane.bounding_box()["height"] > 4000


def test_two_failures_are_compared_and_a_difference_in_order_is_marked(visit):
    page = visit("failures", "#task=order")
    marks = page.locator(".differs")

    assert compared_trials(page) == [0, 1]
    expect(marks).to_have_text([re.compile(f"query='a'.*in another order than in trial {other}") for other in (1, 0)])
    page.get_by_label("Trial to compare with").select_option("2")
    expect(marks).to_have_text([re.compile("query='a'.*more often than in trial 0")])
    page.get_by_label("Trial to compare with").select_option("0")
    assert compared_trials(page) == [2, 0]


def test_a_trial_shows_its_model_tokens_cost_and_time(visit):
    facts = visit("http", "#task=t").locator(".facts").first

    expect(facts).to_have_text(re.compile(r"gpt-4o · 1,000 tokens in, 100 out · agent \$0.00350, [\d.]+ m?s"))


def test_http_calls_hide_the_recorder_s_fields_and_functions_keep_theirs(visit):
    calls = visit("http", "#task=t").locator(".pane").first.locator("li:has(.answer) code")

    expect(calls).to_have_text(
        [
            re.compile(r"^GET http://127.0.0.1:\d+/gzip$"),
            "→ 200 json={'packed': True}",
            re.compile(r"^refund: POST http://127.0.0.1:\d+/orders/A100 query={'notify': '1'} json={'amount': 42}$"),
            "→ 200 json={'refunded': 'A100'}",
            "fetch(method='GET', url='https://shop.example', fields={'a': 1})",
            "→ {'status': 200, 'reason': 'mine'}",
        ]
    )


def test_the_baseline_is_named_and_every_task_that_moved_is_a_link(visit):
    page = visit("moved", "#find=t1")
    worse, better = (page.get_by_role("list", name=name).get_by_role("link") for name in ("Worse", "Better"))

    expect(page.locator("#baseline h2")).to_have_text("Against the baseline monday")
    assert sorted(worse.all_text_contents()) == sorted(f"t{n}" for n in range(0, 40, 4))
    expect(better).to_have_count(30)
    worse.last.click()
    expect(page.locator("#detail-title")).to_have_text("t36")
    assert page.url.endswith("&find=t1")


def test_a_task_is_not_called_worse_for_its_unresolved_trials(visit):
    baseline = visit("compared").locator("#baseline")

    expect(baseline.get_by_role("list", name="Worse")).to_have_text("wobbly 8/8 → 5/8")
    expect(baseline.get_by_role("list", name="Unresolved")).to_have_text("unsure 8/8 → 7/8 (1 unresolved)")
    expect(baseline).to_contain_text("Removed: dropped")


def test_markup_stays_text_even_without_the_content_security_policy(visit):
    page = visit("hostile", bypass_csp=True)

    expect(page.locator(".name")).to_have_text(HOSTILE_NAME)
    page.locator(".name").click()

    assert page.title().startswith(HOSTILE_NAME)
    assert page.locator("img, i").count() == 0
    for place in ("header", ".why", "#baseline", "#prompt", ".reason"):
        expect(page.locator(place).first).to_contain_text("</script><img src=x onerror=")
    expect(page.locator("#prompt")).to_contain_text(r"\x1b[2J\x00\x9b\ufffe ]]> &amp; {{ 7*7 }}")


def test_ten_thousand_trials_open_quickly_and_the_last_can_be_read(visit):
    page = visit("large")
    session = page.context.new_cdp_session(page)
    # The page's own CPU time, which other work on the machine does not lengthen.
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.reload()
    expect(page.locator("#matching")).to_have_text("500 of 500 shown")
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}

    assert 0 < metrics["TaskDuration"] < 1.5
    assert page.locator(".trials .mark").count() == 10_000
    page.get_by_label("Find").fill("said bad")
    expect(page.locator("#matching")).to_have_text("500 of 500 shown, 500 trials marked")
    row(page, "t499").locator(".mark").last.click()
    expect(page.locator(".pane").first).to_contain_text("t499 19")
