import time


def enter(page, box, text):
    field = page.locator(f"#{box}").locator("input, textarea")
    field.fill(str(text))
    field.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, tab):
    page.get_by_role("tab", name=tab).click()


def download(page, name):
    with page.expect_download() as started:
        press(page, name)
    return started.value


def figure(page, label):
    return page.locator("#stats .wi-figures div").filter(has=page.get_by_text(label, exact=True)).locator("dd")


def sign_in(page, token):
    if not page.get_by_placeholder("hf_…").is_visible():
        press(page, "Sign in")
    page.get_by_placeholder("hf_…").fill(token)
    press(page, "Use token")


def wait_until(condition):
    for _ in range(300):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("the condition never came true")


def transfer_ended(hub):
    before = hub.sent
    time.sleep(0.5)
    return hub.sent == before
