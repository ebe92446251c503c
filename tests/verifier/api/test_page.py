"""The page at `/`, in Chromium."""

import re
import threading

import pytest
from selenium import webdriver
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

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
        self.answered_after(lambda: self.type(question, Keys.ENTER))

    def answered_after(self, action):
        num_sent = self.run("return sent.length")
        action()
        eventually(lambda: self.run("return sent.length") > num_sent and self.text("#send") == "Send")

    def find(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def click(self, selector):
        self.find(selector)[0].click()

    def record_requests(self):
        eventually(lambda: self.text("#model"))
        self.await_focus("message")
        self.run(
            """const real = fetch; window.sent = []; document.querySelector('#most').value = 60;
            window.fetch = (url, o) => !o.body ? real(url, o) : (sent.push(JSON.parse(o.body)),
                real(url, {...o, body: JSON.stringify({...JSON.parse(o.body), ...window.fields})}));"""
        )

    def reload(self):
        self.browser.refresh()
        self.record_requests()


def saying(text):
    """Return the fields that make any model answer with this text."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 900}


@pytest.fixture
def page(browser, server):
    browser.get(server.url)
    page = Page(browser)
    if not page.run("return sessionStorage.token"):
        page.await_focus("token")
        page.type("wrong", Keys.ENTER)
        eventually(lambda: "refused" in page.text("#problem"))
        page.type(TOKEN, Keys.ENTER)
    page.record_requests()
    yield page
    page.run("localStorage.clear()")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert not [entry for entry in browser.get_log("browser") if entry["source"] != "network"]


def test_the_page_needs_no_token_and_allows_only_its_own_files(server):
    response = server.http.get(server.url)
    assert response.status_code == 200 and "default-src 'none'" in response.headers["content-security-policy"]
    assert server.http.get(f"{server.url}/static/page.py").status_code == 404
    assert server.http.get(f"{server.url}/static/%2e%2e/page.py").status_code == 404
    assert server.http.get(f"{server.url}/static/vendor/purify.min.js").status_code == 200
    proxied = {"Origin": "http://proxy.example"}  # as a browser asks for a module through a proxy
    assert server.http.get(f"{server.url}/static/page.js", headers=proxied).status_code == 200
    assert server.http.get(f"{server.url}/v1/models", headers=proxied).status_code == 403
    assert server.http.get(f"{server.url}/v1/models").status_code == 401


@pytest.mark.slow
def test_a_chat_by_keyboard_marks_drafts_and_replays_without_them(page, pair):
    page.run("document.querySelector('#temperature').value = 0.8")
    words = "[a-z]{2,9}( [a-z]{2,9}){60}"  # which Markdown leaves as they are
    page.ask("Hello", structured_outputs={"regex": words})
    seed = page.run("return sent[0].seed")
    expected = pair.client.generate("Hello", temperature=0.8, seed=seed, max_tokens=60, regex=words)
    assert page.text(".text p") == expected.text.strip() and 0 < len(page.text(".text mark")) < len(expected.text)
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
    assert page.text(".text p") == f"{MARKUP}{'w' * 70}End" and page.text(".text pre") == f"{MARKUP}\n"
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
    eventually(lambda: page.run("return document.querySelector('#reading').hidden"))


HOSTILE_MARKDOWN = """# Title

Some **bold** and `code`. <script>document.title = 1</script>
![picture](http://127.0.0.1:9/a.png) [good](https://example.com/) [bad](javascript:alert(1))

- one
- <iframe src="//127.0.0.1:9"></iframe>

| a | b |
|---|--:|
| 1 | 2 |
"""


@pytest.mark.slow
def test_markdown_is_rendered_with_its_marks_and_hostile_html_stays_text(page):
    page.ask("Hello", **saying(HOSTILE_MARKDOWN))
    rendered = [page.text(f".text {tag}") for tag in ("h1", "strong", "code", "li:first-child", "td.right")]
    assert rendered == ["Title", "bold", "code", "one", "2"]
    assert "<script>document.title = 1</script>" in page.text(".text") and "<iframe" in page.text(".text li")
    assert not page.find(".text :is(img, script, iframe)") and page.browser.title == "Draftwire"
    assert [link.get_attribute("href")[:4] for link in page.find(".text a")] == ["http", "http"]
    assert page.text(".text mark")
    assert not page.run(
        "return performance.getEntriesByType('resource').filter(e => !e.name.startsWith(origin)).length"
    )


@pytest.mark.slow
def test_marks_land_on_the_drafted_characters_whatever_the_markup_around_them(page):
    source = "## 🎉 a **bold** b\n\n1. c\n   ```\n   x\n   yz\n   ```"
    stretches = ["ol", "b\n\n1. c", "z"]
    marked = page.browser.execute_async_script(
        """const [source, stretches, done] = arguments;
        const marks = stretches.map(each => [source.indexOf(each), source.indexOf(each) + each.length]);
        import(`${origin}/static/markdown.js`).then(({renderMarkdown}) =>
            done([...renderMarkdown(source, marks).querySelectorAll('mark')].map(each => each.textContent)));""",
        source,
        stretches,
    )
    assert marked == ["ol", "b", "c", "z"]


@pytest.mark.slow
def test_chats_and_settings_outlast_a_reload_until_they_are_deleted(page):
    page.click("#composer summary")
    page.find("#system")[0].send_keys("Be brief.")
    page.click("#message")
    page.ask("First", **saying("One **answer**"))
    before = page.run("return document.querySelector('#chat').innerHTML.replace(' aria-busy=\"false\"', '')")
    page.reload()
    assert page.run("return document.querySelector('#chat').innerHTML") == before and page.text(".text mark")
    page.ask("Second")
    sent = [each["content"] for each in page.run("return sent[0].messages")]
    assert sent == ["Be brief.", "First", "One **answer**", "Second"]
    page.click("#clear")
    page.ask("Other")
    page.click("#chats")
    assert [row.text for row in page.find("#saved .open")] == ["Other", "First"]
    page.click("#saved .delete")
    page.click("#saved .open")
    assert page.text(".question") == "FirstSecond"
    page.click("#chats")
    page.click("#delete-all")
    page.browser.switch_to.alert.accept()
    page.reload()
    assert not page.text("#chat") and page.run("return Object.keys(localStorage)") == ["draftwire-settings-v1"]


@pytest.mark.slow
def test_an_answer_is_copied_and_regenerated_and_a_question_is_edited(page):
    page.ask("First", **saying("A *text*\n```\ncode\n```"))
    for button, copied in ((".copy", "A *text*\n```\ncode\n```"), (".copy-code", "code\n")):
        page.click(button)
        page.click("#message")
        page.type(Keys.CONTROL, "v")
        assert page.run("const pasted = message.value; message.value = ''; return pasted") == copied
    page.ask("Second", **saying("Two"))
    page.run("window.fields = arguments[0]", saying("Again"))
    page.answered_after(lambda: page.click(".turn:last-child .regenerate"))
    assert page.text(".question") == "FirstSecond" and page.text(".turn:last-child .text p") == "Again"
    assert page.run("return sent[2].messages") == page.run("return sent[1].messages")
    for fields, questions in (({"temperature": -1}, "FirstSecond"), (saying("New"), "First!")):
        page.run("window.fields = arguments[0]", fields)
        page.click(".edit")
        page.answered_after(lambda: page.type(Keys.END, "!", Keys.ENTER))
        assert page.text(".question") == questions  # a refusal loses no turn


@pytest.mark.slow
def test_a_change_of_model_loads_it_and_outlasts_a_reload(page, servers, tiny, tmp_path):
    (tmp_path / "second").symlink_to(tiny)
    second = str(tmp_path / "second")
    several = servers.verifier(tiny, other_model=[second])
    page.browser.get(several.url)
    page.record_requests()
    Select(page.find("#model")[0]).select_by_value(second)
    page.reload()
    page.ask("Hello")
    assert page.text(".facts span").startswith(second)
    assert [card["loaded"] for card in several.http.get("/v1/models").json()["data"]] == [False, True]
