"""The report as a person uses it. Every test also fails on a console error, or on any request."""

import pytest

from auditbot.render.report import write_report
from auditbot.render.templates import Templates
from auditbot.runs.audit import Audit
from tests.report import samples

TEMPLATES = Templates()


@pytest.fixture
def visit(browser, tmp_path):
    context = browser.new_context(offline=True, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(10_000)
    page, path = context.new_page(), tmp_path / "report.html"
    errors, requests = [], set()
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.add(request.url))

    def opened(sweep):
        page.goto(write_report(Audit.from_sweep(sweep), TEMPLATES, tmp_path).as_uri())
        return page

    yield opened
    context.close()
    assert (errors, requests) == ([], {path.as_uri()})


def listed(page):
    names = page.locator("#ops tbody tr:visible :is(summary, .name)").all_text_contents()
    return [name.rpartition(".")[2] for name in names]


def test_ops_are_searched_by_name_kind_and_reason(visit):
    page = visit(samples.run())
    for words, expected in [
        ("AUGMENTATION.she", ["Shear"]),
        ("launch-bound loop", ["Loop"]),
        ("writes files", ["load"]),
        ("nothing like it", []),
    ]:
        page.fill("#search", words)
        assert listed(page) == expected
    assert page.inner_text("#shown") == "No op matches."
    page.fill("#search", "")
    page.select_option("#status", "slow")
    assert listed(page) == ["Loop", "Pool"]


def test_ops_are_sorted_by_value_with_empty_cells_last(visit):
    page = visit(samples.run())
    by_launches = page.get_by_role("button", name="Launches")
    by_launches.click()
    assert listed(page)[:3] == ["Loop", "Healthy", "Pool"]
    by_launches.click()
    assert listed(page)[:3] == ["Pool", "Healthy", "Loop"]
    page.locator("th button", has_text="MPS").click()
    assert listed(page)[:3] == ["Loop", "Pool", "Healthy"]
    page.locator("th button", has_text="Op").click()
    assert listed(page)[:3] == ["Chatty", "Healthy", "Loop"]


def test_the_keyboard_opens_a_finding_and_copies_its_reproducer(visit):
    sweep = samples.run()
    page = visit(sweep)
    assert not page.is_visible("#finding-1 .error")
    for target in ("#finding-1 > summary", "#finding-1 .copy"):
        for _ in range(20):
            page.keyboard.press("Tab")
            if page.evaluate("target => document.activeElement.matches(target)", target):
                break
        page.keyboard.press("Enter")
    assert page.is_visible("#finding-1 .error")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == sweep.findings[0].repro


def test_links_reach_what_is_folded_away_or_filtered_out(visit):
    page = visit(samples.run())
    page.fill("#search", "chatty")
    page.click("#ops tbody tr:visible a")
    page.locator("#minor .evidence").wait_for()
    page.locator("#times circle", has_text="Pool").click()
    page.locator("#ops tr:target li", has_text="CPU 10 ms, MPS 50 ms").wait_for()


def test_markup_in_an_error_stays_text(visit):
    page = visit(samples.run(samples.HOSTILE))
    page.click("#finding-1 > summary")
    assert page.inner_text("#finding-1 .error") == f"RuntimeError: {samples.HOSTILE}"
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    page.fill("#search", "onerror")
    assert page.inner_text("#shown") == "1 shown"


def test_a_phone_needs_no_sideways_scrolling_and_dark_is_dark(visit):
    page = visit(samples.run("long" * 60))
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/[0-9]+/)[0])"
    light = page.evaluate(red)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(red) < 64 < 192 < light


def test_on_a_phone_a_changed_line_fills_the_width_beside_its_sign(visit):
    page = visit(samples.run(f"        {'name' * 20}"))
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    line = page.locator(".added", has_text="name").first
    first_row = line.evaluate("line => line.getClientRects()[0].width")
    assert first_row > 0.85 * line.evaluate("line => line.closest('pre').clientWidth")
