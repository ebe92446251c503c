"""The page at `/`, in Chromium."""

import re
import threading

import pytest
from selenium import webdriver
from selenium.webdriver import Keys

from draftwire.serving.security import Security
from support.servers import eventually, require_program

TOKEN = "a-token-of-some-length"
MARKUP = '<img src=x onerror="document.title=1"><b>🎉</b>'


@pytest.fixture(scope="module")
def server(shared, tiny, drafter):
    return shared.verifier(tiny, drafter, security=Security(TOKEN))


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium")
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-gpu", "--no-proxy-server"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver"))) as driver:
        yield driver


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def text(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent).join('')", selector
        )

    def await_focus(self, name):
        eventually(lambda: self.run("return document.activeElement.id") == name)

    def type(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def ask(self, question, **fields):
        """`fields` join the page's request, to steer a random model."""
        self.run("window.fields = arguments[0]", fields)
        before = self.text(".facts span")
        self.type(question, Keys.ENTER)
        eventually(lambda: self.text(".facts span") != before or self.text("#problem"))


@pytest.fixture
def page(browser, server):
    browser.get(server.url)
    page = Page(browser)
    if not page.run("return sessionStorage.token"):
        page.await_focus("token")
        page.type("wrong", Keys.ENTER)
        eventually(lambda: "refused" in page.text("#problem"))
        page.type(TOKEN, Keys.ENTER)
    eventually(lambda: page.text("#model"))
    page.await_focus("message")
    page.run(
        """const real = fetch; window.sent = []; document.querySelector('#most').value = 60;
        window.fetch = (url, o) => (sent.push(JSON.parse(o.body)),
            real(url, {...o, body: JSON.stringify({...JSON.parse(o.body), ...window.fields})}));"""
    )
    yield page
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


def test_the_page_needs_no_token_and_allows_only_its_own_files(server):
    response = server.http.get(server.url)
    assert response.status_code == 200 and "default-src 'none'" in response.headers["content-security-policy"]
    assert server.http.get(f"{server.url}/static/page.py").status_code == 404
    assert server.http.get(f"{server.url}/v1/models").status_code == 401


@pytest.mark.slow
def test_a_chat_by_keyboard_marks_drafts_and_replays_without_them(page, pair):
    page.run("document.querySelector('#temperature').value = 0.8")
    page.ask("Hello", min_tokens=60)
    seed = page.run("return sent[0].seed")
    expected = pair.client.generate("Hello", temperature=0.8, seed=seed, max_tokens=60, min_tokens=60)
    assert page.text(".text") == expected.text and 0 < len(page.text(".text mark")) < len(expected.text)
    assert float(page.text("#speed")) > 0 and float(page.text("#length")) > 1 and "ms" in page.text("#handoff")
    page.type(Keys.SHIFT, Keys.TAB)
    page.type(Keys.ENTER)
    eventually(lambda: "identical" in page.text(".verdict"))
    assert page.run("return sent[1].max_draft_tokens") == 0 and page.text(".lane output").count("tokens/s") == 2
    page.type(Keys.TAB)
    page.ask("More")
    assert [each["content"] for each in page.run("return sent[2].messages")] == ["Hello", expected.text, "More"]


@pytest.mark.slow
def test_markup_stays_text_on_a_phone_in_the_dark(page):
    light = page.run("return getComputedStyle(document.body).backgroundColor")
    phone = {"width": 340, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    page.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    page.ask(
        "<b>Hi</b>", structured_outputs={"choice": [f"{MARKUP}{'w' * 70}\n```html\n{MARKUP}\n```\nEnd"]}, max_tokens=300
    )
    assert page.text(".text") == f"{MARKUP}{'w' * 70}\n{MARKUP}\nEnd" and page.text(".text pre") == f"{MARKUP}\n"
    assert page.text(".question") == "<b>Hi</b>" and page.run("return document.querySelector('#chat img')") is None
    assert page.run("return Math.max(document.documentElement.scrollWidth, scroller.scrollWidth)") <= 340
    assert page.run("return getComputedStyle(document.body).backgroundColor") != light


@pytest.mark.slow
def test_a_refusal_is_shown_and_gives_the_message_back(page):
    page.ask("Hello", temperature=-1)
    assert "temperature" in page.text("#problem") and page.run("return message.value") == "Hello"
    assert not page.text("#chat")


@pytest.mark.slow
def test_a_bar_shows_while_a_slow_prompt_is_read(page, server, monkeypatch):
    cost, release = server.service.engine.drafting.cost, threading.Event()
    monkeypatch.setattr(cost, "per_position", 0.1)
    monkeypatch.setattr(cost, "observe", lambda *_: release.wait(30))
    page.type("Tell me more. " * 9, Keys.ENTER)
    eventually(lambda: not page.run("return document.querySelector('#reading').hidden"))
    assert re.fullmatch(r"Read \d+ of \d+ tokens, \d+ reused, 0:\d\d left", page.text("#reading span"))
    release.set()
    eventually(lambda: page.text(".facts span"))
    assert page.run("return document.querySelector('#reading').hidden")
