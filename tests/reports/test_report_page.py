import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.reported_runs import BAD, GOOD, HOSTILE_NAME, Planner, add, command, hostile_run, mixed_run

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on PATH: install the `chromium` package")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Written before the browser starts, because Playwright keeps an event loop running in this thread."""
    root = tmp_path_factory.mktemp("pages")
    (root / "pyproject.toml").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        baseline = Planner().run({"wobbly": [GOOD] * 8, "dropped": [GOOD] * 8}).run
        mixed_run(out=Path("out"))
        command("report", "last", "--html", "mixed.html")
        command("report", "last", "--html", "compared.html", "--baseline", baseline)
        hostile_run(baseline=Planner().run({HOSTILE_NAME: [GOOD] * 2}, name=HOSTILE_NAME).run)
        command("report", "last", "--html", "hostile.html")
        Planner().run({"t": [[add("eggs", note="a"), add("x" * 900), "bad"], [add("eggs", note="b"), "ok"]]})
        command("report", "last", "--html", "long.html")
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
    expect(page.locator("#matching")).to_have_text("0 of 4 shown")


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


@pytest.mark.parametrize("name", ["compared", "hostile", "long"])
def test_nothing_overflows_a_phone(visit, name):
    page = visit(name, viewport={"width": 360, "height": 700})

    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".name").first.click()
    assert page.locator("dialog").evaluate("dialog => dialog.scrollWidth - dialog.clientWidth") == 0


def test_a_baseline_adds_what_moved(visit):
    baseline = visit("compared").locator("#baseline")

    expect(baseline.get_by_role("row").filter(has_text="wobbly")).to_contain_text("8/85/8")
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
    row(page, "t499").locator(".mark").last.click()
    expect(page.locator(".pane").first).to_contain_text("t499 19")
