import time


def window(page):
    """`page` may be a frame."""
    return getattr(page, "page", page)


def field(page, box):
    return page.locator(f"#{box}").locator("input, textarea")


def paste(page, box, text):
    """Over what the box holds."""
    field(page, box).click()
    page.evaluate("text => navigator.clipboard.writeText(text)", str(text))
    window(page).keyboard.press("Control+a")
    window(page).keyboard.press("Control+v")


def enter(page, box, text):
    paste(page, box, text)
    window(page).keyboard.press("Enter")


def back(page, steps=1):
    window(page).evaluate("steps => history.go(-steps)", steps)


def upload(page, *paths, button="Upload"):
    with window(page).expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files(paths)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, tab):
    page.get_by_role("tab", name=tab).click()


def download(page, name):
    with window(page).expect_download() as started:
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
