"""The page ends up showing what the visitor last asked for, however the network delays or loses its messages."""

import pytest
import torch
from playwright.sync_api import expect

from tests.helpers import model_files
from tests.web.browser.steps import back, enter, field, figure, press

pytestmark = [pytest.mark.browser, pytest.mark.journey]

# The next event whose body has `late.text` is held before it is sent, or after its reply has come.
SLOW_NETWORK = """
const network = window.fetch;
const held = async (ms) => {
    window.isHeld = true;
    await new Promise((resolve) => setTimeout(resolve, ms));
    window.isHeld = false;
};
window.fetch = async (request, options) => {
    const late = window.late;
    if (!late || !String(request).includes("/queue/join") || !options.body.includes(late.text)) {
        return network(request, options);
    }
    window.late = null;
    if (late.what === "request") await held(late.ms);
    const response = await network(request, options);
    if (late.what === "reply") await held(late.ms);
    return response;
};
"""
HIDDEN = 'Object.defineProperty(document, "visibilityState", { value: "hidden" });'
LOSSY_STREAM = """
const network = window.fetch;
window.fetch = async (request, options) => {
    const response = await network(request, options);
    if (!request.url?.includes("/queue/data") || !window.loses) return response;
    const messages = (await response.text()).split(/(?<=\\n\\n)/);
    if (window.loses === "all") return network(request, options);
    return new Response((window.loses === "end" ? messages.slice(0, 1) : messages.slice(-2)).join(""));
};
"""


@pytest.fixture
def model(publish):
    values = {"zeros": 0.0, "ones": 1.0, "twos": 2.0}
    return publish(model_files({name: torch.full((4, 4), value) for name, value in values.items()}))


def click_row(page, name):
    page.locator(f".wi-row[title='{name}']").click()


def delay(page, what, text, ms=1500):
    page.evaluate("late => window.late = late", {"what": what, "text": text, "ms": ms})


def outlast_the_delay(page):
    page.wait_for_function("window.isHeld === false")
    page.wait_for_timeout(1000)


def expect_at_rest_on(page, name, mean):
    expect(page.locator("#heading h2")).to_have_text(name)
    expect(figure(page, "mean")).to_have_text(mean)
    expect(page.locator("#status")).to_contain_text("Done")
    expect(page.locator(".wi-row[aria-current]")).to_have_attribute("title", name)
    page.wait_for_url(f"**tensor={name}")


def wait_for_the_check(page):
    expect(page.locator("#summary")).to_contain_text("tensor")
    expect(page.locator("#summary")).not_to_contain_text("Checking")


@pytest.mark.parametrize(
    ("what", "tab"), [("request", ""), ("reply", ""), ("reply", HIDDEN)], ids=["request", "reply", "hidden"]
)
def test_a_late_click_does_not_draw_its_tensor_over_the_next(visit, model, what, tab):
    page = visit(script=SLOW_NETWORK + tab, source=model, tensor="zeros")
    expect_at_rest_on(page, "zeros", "0")
    delay(page, what, "ones", ms=2500)
    click_row(page, "ones")
    page.wait_for_timeout(300)
    click_row(page, "twos")
    outlast_the_delay(page)
    expect_at_rest_on(page, "twos", "2")


def test_a_late_reply_does_not_bring_back_the_progress_of_a_job_that_has_ended(visit, model, hub):
    page = visit(script=SLOW_NETWORK, source=model)
    wait_for_the_check(page)
    hub.latency = 1
    click_row(page, "ones")
    expect(page.locator("#status progress")).to_be_visible()
    delay(page, "reply", "check-now", ms=5000)
    page.evaluate("weightInspector.send('check-now')")
    hub.latency = 0
    outlast_the_delay(page)
    expect_at_rest_on(page, "ones", "1")


def test_a_late_comparison_does_not_pass_the_next_one(visit, model, publish):
    page = visit(script=SLOW_NETWORK, a=model, b=model)
    expect(page.locator("#compare-verdict")).to_contain_text("Identical")
    delay(page, "request", "false]")
    press(page, "Compare")
    field(page, "compare-b").fill(publish(model_files({"ones": torch.zeros(4, 4)})))
    press(page, "Compare")
    outlast_the_delay(page)
    expect(page.locator("#compare-verdict")).to_contain_text("Broken")


def test_a_pair_that_is_being_read_goes_with_its_comparison(visit, publish, hub):
    a, b = (publish(model_files({"large": torch.full((2048, 1024), value)})) for value in (1.0, 4.0))
    page = visit(a=a, b=b)
    link = page.locator("#compare-table").get_by_role("button", name="large")
    expect(link).to_be_visible()
    for side in "ab":
        field(page, f"compare-{side}").fill("demo")
    hub.latency = 2
    link.click()
    expect(page.locator("#pair")).to_contain_text("large")
    press(page, "Compare")
    hub.latency = 0
    expect(page.locator("#compare-verdict")).to_contain_text("Identical")
    expect(page.locator("#status")).to_contain_text("Done")
    expect(page.locator("#pair")).not_to_contain_text("large")


def test_back_is_not_undone_by_a_click_that_was_on_its_way(visit, model):
    page = visit(script=SLOW_NETWORK, source=model, tensor="zeros")
    expect_at_rest_on(page, "zeros", "0")
    click_row(page, "ones")
    expect_at_rest_on(page, "ones", "1")
    delay(page, "reply", "twos")
    click_row(page, "twos")
    page.wait_for_timeout(300)
    back(page)
    outlast_the_delay(page)
    expect_at_rest_on(page, "zeros", "0")


def test_typing_goes_on_while_a_source_opens(visit):
    page = visit(script=SLOW_NETWORK)
    delay(page, "reply", '"demo"')
    enter(page, "source", "demo")
    page.wait_for_function("window.isHeld")
    page.keyboard.type("-damaged")
    expect(page.locator("#summary")).to_contain_text("demo")
    expect(field(page, "source")).to_have_value("demo-damaged")


@pytest.mark.parametrize("lost", ["start", "end", "all"])
def test_the_page_starts_again_when_results_are_lost(visit, model, lost):
    page = visit(script=LOSSY_STREAM, source=model, tensor="zeros")
    expect_at_rest_on(page, "zeros", "0")
    wait_for_the_check(page)
    page.wait_for_timeout(1000)
    page.evaluate("lost => window.loses = lost", lost)
    with page.expect_event("load"):
        click_row(page, "ones")
    expect_at_rest_on(page, "zeros", "0")
    click_row(page, "twos")
    expect_at_rest_on(page, "twos", "2")


def test_going_back_from_a_tensor_that_is_being_read_brings_the_dock_to_rest(visit, publish, hub):
    page = visit(source=publish(model_files({"large": torch.ones(2048, 1024)})))
    wait_for_the_check(page)
    hub.latency = 2
    click_row(page, "large")
    expect(page.locator("#status progress")).to_be_visible()
    page.wait_for_url("**tensor=large")
    back(page)
    expect(page.locator("#heading")).to_contain_text("Pick a tensor")
    expect(page.locator("#status progress")).to_have_count(0)
    expect(page.locator(".wi-row[aria-current]")).to_have_count(0)
