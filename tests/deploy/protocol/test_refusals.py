"""A bad request gets a 4xx in OpenAI's error format, with a message that says what to do."""

import http.client
import json
import re
from pathlib import Path

import openai
import pytest
import requests

from tests.support.pictures import encoded, picture
from tests.support.server import KEY, about, data_url
from tests.support.web import WebServer

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [{"type": "custom"}]}, "only 'function'"),
        ({"functions": [TOOL["function"]]}, "write tools"),
        ({"function_call": {"name": "f"}}, "write tool_choice"),
        ({"modalities": ["text", "audio"]}, "does not support 'modalities'"),
        ({"messages": [{"role": "user", "content": [AUDIO]}]}, "parts of type 'input_audio'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "A tool call must"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\]: .*needs content"),
        ({"messages": []}, "messages: .*at least 1"),
        ({"model": None}, "Name a model"),
        ({"max_token": 3}, "Did you mean 'max_tokens'"),
        ({"guided_choice": ["a"]}, "write structured_outputs"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": "3"}, "max_tokens: .*integer"),
        ({"max_completion_tokens": 7}, "differ"),
        ({"temperature": 3}, "temperature: .*2"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty must be"),
        ({"n": 129}, "limit is 128"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "limit of 20"),
        ({"logit_bias": {"999999": 1}}, "ids run to 319"),
        ({"stop": [""]}, "not empty"),
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        ({"mm_processor_kwargs": {"num_crops": 2}}, "has no 'num_crops'"),
        ({"response_format": {"type": "xml"}}, "response_format must be"),
        ({"structured_outputs": {"regex": "("}}, "cannot be followed"),
        ({"structured_outputs": {"json": {"type": "colour"}}}, "cannot be followed"),
        ({"structured_outputs": {"json": nested(70)}}, "nests over 64"),
        ({"structured_outputs": {"json": {"title": "a" * 200_000}}}, "over the limit of 131,072"),
        ({"messages": about(question="a" * 70_000)}, "no room for an answer"),
        ({"messages": about(question="a" * 5_000_000)}, "5,000,000 characters"),
        ({"messages": about(*[picture(1, 1)] * 65)}, "65 images, and the limit is 64"),
        ({"messages": about(data_url(b"no image"))}, "it is not a JPEG"),
        ({"messages": about("data:image/png;base64,*")}, "malformed"),
        ({"messages": about("/a/path.png")}, r"must be http\(s\)"),
        ({"messages": about("ftp://127.0.0.1/a.png")}, r"must be http\(s\)"),
        ({"messages": about(picture(9, 9), detail="max")}, "detail: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(server, fields, message, stream):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 3, "stream": stream} | fields
    assert re.search(message, refusal(server.post(CHAT, body)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"logprobs": 0}, "write prompt_logprobs"), ({"prompt": [1]}, "only for text")],
)
def test_an_echo_that_is_not_supported(server, fields, message):
    body = {"model": "tiny", "prompt": "Hi", "echo": True} | fields
    assert message in refusal(server.post("/v1/completions", body))


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"model": "\\ud800"}', b'{"top_p": NaN}'],
    ids=range(7),
)
def test_a_body_that_is_not_a_json_object(server, body):
    assert "JSON" in refusal(server.post(CHAT, body))


@pytest.mark.parametrize("length", [70_000, 5_000_000])  # too many tokens, or characters
def test_a_prompt_that_is_too_long_has_openais_code(server, length):
    response = server.post(CHAT, {"model": "tiny", "messages": about(question="a" * length)})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_wrong_routes_and_types(server):
    assert "/v1/embeddings" in refusal(server.post("/v1/embeddings", {}), 404)
    assert "GET" in refusal(server.get(CHAT), 405)
    form = server.headers | {"Content-Type": "text/plain"}
    assert "application/json" in refusal(server.post(CHAT, {}, headers=form), 415)


def test_an_error_in_the_middle_of_a_stream(server):
    """Each `a` multiplies the ways to parse the answer, until the engine gives up."""
    grammar = 'start: s "b"\ns: s s s | s s | "a"'
    extra = {"structured_outputs": {"grammar": grammar}}
    (letter,) = server.post("/tokenize", {"model": "tiny", "prompt": "a"}).json()["tokens"]
    stream = server.chat("tiny", HELLO, 5000, extra, stream=True, logit_bias={str(letter): 100})
    assert next(stream).choices[0].delta.content.startswith("a")
    with pytest.raises(openai.APIError, match="cannot be followed") as caught:
        list(stream)
    assert caught.value.type == "invalid_request_error"


def test_a_large_body_is_refused_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", CHAT, b"{", server.headers | {"Content-Length": str(2**27 + 1)})
    response = connection.getresponse()
    assert response.status == 413 and "134,217,728" in json.load(response)["error"]["message"]
    connection.close()


def test_a_large_body_of_no_stated_length_or_of_many_values(server):
    assert "over the limit" in refusal(server.post(CHAT, iter([b" " * 2**20] * 129)), 413)
    assert "values" in refusal(server.post(CHAT, b"[" + b"{}," * 10**6 + b"{}]"), 413)


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_the_key(server, header):
    headers = {"Authorization": header, "Content-Type": "application/json"}
    for path in (CHAT, "/v1/completions", "/tokenize"):
        assert "API key" in refusal(server.post(path, {}, headers=headers), 401)
    assert "API key" in refusal(server.get("/v1/models", headers=headers), 401)
    for path in ("/", "/health", "/metrics"):
        assert server.get(path, headers=headers).status_code == 200


def test_only_listed_sites_may_call_from_a_browser(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = requests.options(server.url + CHAT, headers=headers, timeout=30)
        return response.headers.get("access-control-allow-origin")

    assert allowed("https://app.example") == "https://app.example"
    assert allowed("https://other.example") is None


def test_it_listens_on_loopback(server):
    sockets = [sock for process in server.processes("Proxy") for sock in process.net_connections()]
    assert {sock.laddr.ip for sock in sockets if sock.laddr.port == server.port} == {"127.0.0.1"}


def test_an_image_from_a_url_or_an_allowed_folder(server, media_folder, tmp_path):
    def answer(url):
        return server.chat("tiny", about(url)).choices[0].message.content

    content = encoded(picture(60, 40, 5))
    expected = answer(data_url(content))
    with WebServer({"a": content}, "127.0.0.2") as host:
        assert answer(f"{host.url}/a") == expected
    with WebServer({"a": content}) as host:
        with pytest.raises(openai.BadRequestError, match="--allowed-media-networks"):
            answer(f"{host.url}/a")
        assert not host.hits

    inside, outside = media_folder / "a.png", tmp_path / "b.png"
    inside.write_bytes(content)
    outside.write_bytes(content)
    (media_folder / "link.png").symlink_to(outside)
    assert answer(inside.as_uri()) == expected
    for path in (outside, media_folder / "link.png", f"{media_folder}/../{tmp_path.name}/b.png"):
        with pytest.raises(openai.BadRequestError, match="outside allowed_local_media_path"):
            answer(f"file://{path}")
    with pytest.raises(openai.BadRequestError, match="reads no local files"):
        server.chat("phi", about(inside.as_uri()))


def test_prompts_images_and_the_key_stay_out_of_the_logs(server):
    secret, url = "a-very-private-question", data_url(picture(30, 30, 99))
    server.chat("tiny", about(url, question=secret))
    server.begin("tiny", about(url, question=secret), ignore_eos=True, stream=True).close()
    for fields in ({"n": -1}, {"messages": about(url[:200], question=secret)}):
        refusal(
            server.post(CHAT, {"model": "phi", "messages": about(url, question=secret)} | fields)
        )
    server.wait_until_idle("tiny")
    (flag,) = [a for a in server.processes("gcs_server")[0].cmdline() if a.startswith("--log_dir")]
    logs = [path for path in Path(flag.partition("=")[2]).rglob("*") if path.is_file()]
    everything = server.log + "".join(path.read_text(errors="replace") for path in logs)
    assert "ServeReplica" in everything
    assert not [text for text in (secret, url[100:140], KEY) if text in everything]
