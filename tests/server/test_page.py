"""The page at /, in headless Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.server.support import THINKING_TEMPLATE, recite, thought

QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --window-size=1200,760"
)


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in QUIET.split() + (["--no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on the PATH")
    with open_browser() as browser:
        yield browser


def test_two_turns_behind_a_key(puppet, serve, browser):
    markup = "<img src=x onerror=alert(1)>"
    recite(puppet, thought("Hm") + markup)
    served = serve(api_key=("secret",), chat_template=THINKING_TEMPLATE, max_model_len=256)

    def texts(selector):
        script = "return Array.from(document.querySelectorAll(arguments[0]), e => e.textContent)"
        return browser.execute_script(script, selector)

    def until(condition):
        WebDriverWait(browser, 60, poll_frequency=0.05).until(lambda _: condition())

    def say(text):
        turns = len(texts(".reply"))
        browser.find_element("id", "message").send_keys(text, Keys.ENTER)
        until(lambda: len(texts(".reply")) > turns and texts("#send") == ["Send"])

    browser.get(served.url)
    until(lambda: texts("#status") == ["This server needs its API key."])
    browser.find_element("id", "key").send_keys("secret", Keys.ENTER)
    until(lambda: texts("#status") == ["Ready"])
    browser.get_log("browser")

    say("<b>Hello</b>")
    say("Again")
    assert texts(".user") == ["<b>Hello</b>", "Again"]
    assert (texts(".reply .text"), texts(".reasoning")) == ([markup] * 2, ["Hm"] * 2)
    assert texts("#log img, #log b") == []
    turn = served.ok("/stats")["turns"][0]
    share = f"{100 * turn['cached_tokens'] // turn['prompt_tokens']}%"
    assert turn["cached_tokens"] > 0
    assert f"({share})" in texts(".reply .dim")[1]
    until(lambda: texts("#turns td:nth-child(4)") == [share, "0%"])
    assert texts("#kept") != ["0 kept warm"]
    assert browser.get_log("browser") == []

    say("z" * 200)
    assert texts(".reply .bad")[0].startswith("prompt is too long")
    assert browser.find_element("id", "message").get_property("value") == "z" * 200
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert all(address.startswith(served.url) for address in loaded)
