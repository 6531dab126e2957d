"""How an answer is drawn and timed. The browser is real, and the stream is scripted."""

import json

import pytest
from playwright.sync_api import Error, expect

from foveate.deploy.gateway.playground import content_security_policy, playground_page
from tests.support.playground import last_answer

ORIGIN = "http://playground.invalid"  # the test answers every request
# Replaces the chat route with a stream that the test writes to, and the clock with its own.
SCRIPTED_STREAM = """
  const fetchOthers = window.fetch;
  window.now = 0;
  performance.now = () => window.now;
  window.fetch = async (url, options) => {
    if (!url.endsWith("/chat/completions")) return fetchOthers(url, options);
    window.sent = JSON.parse(options.body);
    const stream = new ReadableStream({start: (controller) => (window.stream = controller)});
    document.body.dataset.isStreaming = true;
    return new Response(stream.pipeThrough(new TextEncoderStream()));
  };
"""
# CommonMark's and GitHub's HTML for each, except that a heading is two levels lower and a list
# item always has a paragraph.
MARKDOWN = {
    "# A\n### B": "<h3>A</h3><h5>B</h5>",
    "a\nb\n\nc\n\n---": "<p>a\nb</p><p>c</p><hr>",
    "**a** *b* __c__ _d_ ~~e~~ ***f***": "<p><strong>a</strong> <em>b</em> <strong>c</strong> "
    "<em>d</em> <del>e</del> <strong><em>f</em></strong></p>",
    "**a *b* c** **d *e***": "<p><strong>a <em>b</em> c</strong> <strong>d <em>e</em></strong></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    r"2 * 3 * 4, a_b_c, \*d\*, $5 or $6": "<p>2 * 3 * 4, a_b_c, *d*, $5 or $6</p>",
    r"$a*b*c$ \(x*y*z\)": r"<p>$a*b*c$ \(x*y*z\)</p>",
    "`*a*` `` b`c ``": "<p><code>*a*</code> <code>b`c</code></p>",
    "````md\n```\n  # a\n````\nb": "<pre>```\n  # a</pre><p>b</p>",
    "```\nunfinished **": "<pre>unfinished **</pre>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n   - b\n\n4. c\n- d": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><ul><li><p>d</p></li></ul>",
    "x\n| a | b |\n|---|--:|\n| c\\|d<br>e | |": '<p>x</p><div class="table"><table><tr>'
    '<th>a</th><th class="right">b</th></tr><tr><td>c|d<br>e</td><td class="right"></td></tr>'
    "</table></div>",
}
HOSTILE = [
    "<script>document.title = 'run'</script>",
    "<img src=/leak onerror=\"document.title = 'run'\">",
    "<style>@import '/leak';</style><iframe src=/leak></iframe><link rel=prefetch href=/leak>",
    "<br onfocus=alert(1)><meta http-equiv=refresh content='0;/leak'>",
    "![a](/leak) ![b](data:image/svg+xml,x) [c](javascript:alert(1)) <javascript:alert(1)>",
    '[a](/leak "t" onclick="alert(1)") [![b](/leak)](/leak)\n\n[d]: /leak',
    '```"><img src=/leak>\n</pre><img src=/leak>\n```',
    "| <img src=/leak> |\n|-|\n| `</code><img src=/leak>` |",
]


@pytest.fixture
def page(blank_page):
    """Without the server's content security policy, so that the renderer alone is tested."""
    return open_page(blank_page, {})


def open_page(page, headers):
    replies = {
        "/": {"body": playground_page(), "content_type": "text/html", "headers": headers},
        "/v1/models": {"json": {"data": [{"id": "m", "detail": "auto"}]}},
        "/tokenize": {"json": {"count": 9, "max_model_len": 99, "images": []}},
    }
    page.route("**/*", lambda route: route.fulfill(**replies[route.request.url[len(ORIGIN) :]]))
    page.add_init_script(SCRIPTED_STREAM)
    page.goto(ORIGIN)
    return page


def begin(page):
    page.get_by_role("textbox", name="Question").fill("Why?")
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("body")).to_have_attribute("data-is-streaming", "true")


def send(page, delta, tokens=1, ms=0):
    usage = {"completion_tokens": tokens, "prompt_tokens": 1200}
    usage["prompt_tokens_details"] = {"cached_tokens": 16}
    event = f"data: {json.dumps({'choices': [{'delta': delta}], 'usage': usage})}\n\n"
    page.evaluate("([event, ms]) => { now = ms; stream.enqueue(event) }", [event, ms])


def finish(page):
    page.evaluate("delete document.body.dataset.isStreaming; stream.enqueue('data: [DONE]\\n\\n')")
    expect(page.locator("#send")).to_have_text("Ask")
    expect(page.locator("#error")).to_be_hidden()
    return last_answer(page)


def answer_with(page, text):
    begin(page)
    send(page, {"content": text})
    return finish(page)


def test_markdown(page):
    drawn = {text: answer_with(page, text).inner_html() for text in MARKDOWN}
    assert {text: html.replace(' class=""', "") for text, html in drawn.items()} == MARKDOWN


def test_a_models_text_can_neither_run_nor_fetch(page):
    urls = set()
    page.on("request", lambda request: urls.add(request.url.removeprefix(ORIGIN)))
    text = "\n\n".join(HOSTILE)
    begin(page)
    send(page, {"reasoning": text, "content": text})
    answer = finish(page)
    for line in HOSTILE[:4]:
        expect(answer).to_contain_text(line)
    expect(answer).to_contain_text("c (javascript:alert(1))")
    names = "nodes => nodes.flatMap((node) => [node.localName, ...node.getAttributeNames()])"
    used = set(page.locator(":is(.answer, .reasoning div) *").evaluate_all(names))
    assert used == {"p", "span", "pre", "code", "div", "table", "tr", "th", "td", "class"}
    assert urls <= {"/v1/models", "/tokenize"}
    assert page.title() == "Foveate playground"


def test_the_policy_lets_the_page_run_and_parse_no_html(blank_page):
    policy = content_security_policy(playground_page())
    page = open_page(blank_page, {"Content-Security-Policy": policy})
    expect(answer_with(page, "*a*").locator("em")).to_have_text("a")
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>a</b>'")


def test_a_model_that_repeats_a_mark_is_still_drawn(page):
    for mark in ("> ", "- ", "*a ", "[", "`a``", "|"):
        expect(answer_with(page, f"{mark * 10_000}end")).to_contain_text("end")


def test_json_keeps_its_digits_and_its_order_while_unfinished(page):
    page.get_by_label("JSON schema").fill("{}")
    answer = answer_with(page, '{"b":12345678901234567890, "1":[{}],"c":"x\\", {y')
    expected = '{\n  "b": 12345678901234567890,\n  "1": [\n    {}\n  ],\n  "c": "x\\", {y'
    assert answer.text_content() == expected


def test_the_rate_leaves_out_the_time_to_the_first_token(page):
    timing = page.locator(".timing")
    begin(page)
    expect(timing).to_have_text("Waiting for the first token…")
    send(page, {"content": "a"}, tokens=2, ms=1500)
    expect(timing).to_have_text(
        "m · first token after 1.50 s · 2 tokens · prompt of 1,200, 16 cached"
    )
    send(page, {"content": "b"}, tokens=52, ms=3500)
    expect(timing).to_contain_text("first token after 1.50 s · 25.0 tokens/s · 52 tokens")
    send(page, {}, tokens=52, ms=9000)
    finish(page)
    expect(timing).to_contain_text("25.0 tokens/s")


def test_reasoning_is_folded_and_is_not_sent_back(page):
    begin(page)
    send(page, {"reasoning": "Let me see."})
    send(page, {"content": "Yes."}, tokens=2)
    expect(finish(page)).to_have_text("Yes.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    begin(page)
    assert page.evaluate("sent.messages[1]") == {"role": "assistant", "content": "Yes."}
