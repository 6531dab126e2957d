"""What a user does in the playground, and a proxy to put before it."""

import base64
import contextlib
import os
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import requests
from playwright.sync_api import expect

from tests.support.server import KEY

GIVE_FILE = """([kind, content, text]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt(0));
  data.items.add(new File([bytes], "a.png", {type: "image/png"}));
  if (text) data.setData("text/plain", text);
  const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
  document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


def sign_in(page, url, model="tiny"):
    """Answers are then shown as written, since a tiny model's are random characters."""
    page.goto(url)
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").press("Enter")
    page.locator("#model").select_option(model)
    page.get_by_label("Max tokens").fill("20")
    page.get_by_label("Format answers").uncheck()
    return page


def give(page, kind, content, text=""):
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(content).decode(), text])


def choose(page, files):
    listed = [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
    page.locator("#files").set_input_files(listed)


def begin_an_endless_answer(page):
    def never_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/chat/completions", never_ending)
    page.get_by_label("Max tokens").fill("60000")
    page.get_by_role("button", name="Ask").click()
    expect(last_answer(page)).not_to_be_empty()


def last_answer(page):
    return page.locator(".answer").last


def text_of(completion):
    return completion.choices[0].message.content


def press(page, button):
    """Presses Ask or Retry, and returns the answer."""
    with page.expect_request("**/chat/completions"):
        page.get_by_role("button", name=button).click()
    expect(page.locator("#send")).to_have_text("Ask")
    expect(page.locator("#error")).to_be_hidden()
    return last_answer(page).text_content()


def ask(page, question=None):
    if question is not None:
        page.get_by_role("textbox", name="Question").fill(question)
    return press(page, "Ask")


def copied(page, form):
    page.get_by_role("button", name=f"Copy as {form}").click()
    expect(page.locator("#copied")).to_contain_text("Copied")
    code = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in code
    return code


def run_code(code, *command, folder=None):
    environment = os.environ | {"FOVEATE_API_KEY": KEY, "PYTHONUTF8": "1"}
    done = subprocess.run(
        command, input=code.encode(), env=environment, cwd=folder, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def run_job(code, folder):
    """Adds the dtype that the tests' servers have, as the page's note says to."""
    program = f'foveate() {{ {shlex.quote(sys.executable)} -m foveate "$@" --dtype float32; }}'
    run_code(f"{program}\n{code}", "sh", folder=folder)


def run_folder_job(code, folder, files):
    (folder / "inputs").mkdir()
    for name, content in files.items():
        (folder / "inputs" / name).write_bytes(content)
    run_job(code, folder)
    return pq.read_table(folder / "answers").sort_by("id").to_pylist()


@contextlib.contextmanager
def prefix_proxy(server, prefix):
    """Shows the server only under `prefix`, which it strips. Yields that URL."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix):
                self.send_error(404)
                return
            url = server.url + (self.path.removeprefix(prefix) or "/")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = requests.request(self.command, url, data=body, headers=dict(self.headers))
            self.send_response(reply.status_code)
            for name in ("Content-Type", "Content-Security-Policy"):
                if name in reply.headers:
                    self.send_header(name, reply.headers[name])
            self.end_headers()
            with contextlib.suppress(ConnectionError):  # the page abandons a count that is outdated
                self.wfile.write(reply.content)

        do_GET = forward
        do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()
