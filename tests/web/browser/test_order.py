"""The page ends up showing the server's last word, however the network delays or ends its replies."""

import pytest
import torch
from playwright.sync_api import expect

from tests.helpers import model_files
from tests.web.browser.steps import back, field, figure

pytestmark = pytest.mark.browser

LATE_REPLY = """
const network = window.fetch;
window.fetch = async (request, options) => {
    const response = await network(request, options);
    if (String(request).includes("/queue/join") && options.body.includes("ones") && window.delay) {
        window.isLate = true;
        await new Promise((resolve) => setTimeout(resolve, window.delay));
        window.isLate = false;
    }
    return response;
};
"""
HIDDEN = 'Object.defineProperty(document, "visibilityState", { value: "hidden" });'
ENDED_BY_A_PROXY = """
const network = window.fetch;
window.fetch = async (request, options) => {
    const response = await network(request, options);
    if (!request.url?.includes("/queue/data") || !window.ends) return response;
    return new Response((await response.body.getReader().read()).value);
};
"""


@pytest.fixture
def model(publish):
    values = {"zeros": 0.0, "ones": 1.0, "twos": 2.0}
    return publish(model_files({name: torch.full((4, 4), value) for name, value in values.items()}))


def pick(page, name):
    page.locator(f".wi-row[title='{name}']").click()


def expect_at_rest_on(page, name, mean):
    expect(page.locator("#heading h2")).to_have_text(name)
    expect(figure(page, "mean")).to_have_text(mean)
    expect(page.locator("#status")).to_contain_text("Done")


@pytest.mark.parametrize("tab", ["", HIDDEN], ids=["visible", "hidden"])
def test_a_late_reply_does_not_draw_the_tensor_before_over_the_next(visit, model, tab):
    page = visit(script=LATE_REPLY + tab, source=model, tensor="zeros")
    expect_at_rest_on(page, "zeros", "0")
    page.evaluate("window.delay = 1500")
    pick(page, "ones")
    page.wait_for_function("window.isLate")
    page.wait_for_timeout(300)
    pick(page, "twos")
    page.wait_for_function("!window.isLate")
    page.wait_for_timeout(500)
    expect_at_rest_on(page, "twos", "2")


def test_a_result_that_a_proxy_cuts_off_is_fetched_again(visit, model):
    page = visit(script=ENDED_BY_A_PROXY, source=model, tensor="zeros")
    expect_at_rest_on(page, "zeros", "0")
    expect(page.locator("#summary")).not_to_contain_text("Checking")
    page.wait_for_timeout(300)
    page.evaluate("window.ends = true")
    with page.expect_event("load"):
        pick(page, "ones")
    expect(field(page, "source")).to_have_value(model)
    pick(page, "twos")
    expect_at_rest_on(page, "twos", "2")


def test_going_back_from_a_tensor_that_is_being_read_brings_the_dock_to_rest(visit, publish, hub):
    page = visit(source=publish(model_files({"large": torch.ones(2048, 1024)})))
    expect(page.locator("#heading")).to_contain_text("Pick a tensor")
    expect(page.locator("#summary")).not_to_contain_text("Checking")
    hub.latency = 2
    pick(page, "large")
    expect(page.locator("#status progress")).to_be_visible()
    page.wait_for_url("**tensor=large")
    back(page)
    expect(page.locator("#heading")).to_contain_text("Pick a tensor")
    expect(page.locator("#status progress")).to_have_count(0)
