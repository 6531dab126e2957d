"""The official client against a real server. Its types validate each response strictly."""

import json
import os
import re
import subprocess
import sys

import jsonschema
import openai
import pytest
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import BaseModel, Field

from foveate import LLM, SamplingParams
from foveate.deploy.protocol.requests import ChatRequest, CompletionRequest
from foveate.processors.labels import is_ignorable
from tests.support.checkpoints.idefics3 import SMOLVLM, Case, Reference
from tests.support.pictures import photograph, picture
from tests.support.server import KEY, about, data_url

HELLO = [{"role": "user", "content": "Hello"}]
TOKENS = {"return_token_ids": True, "ignore_eos": True}


@pytest.fixture(params=["tiny", "phi", SMOLVLM])
def model(request):
    if request.param == SMOLVLM:
        request.getfixturevalue("smolvlm")
    return request.param


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    assert [choice.finish_reason is None for choice in choices][-2:] in ([False], [True, False])
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    return "".join(choice.delta.content for choice in choices)


def test_every_field_of_the_official_client_is_supported_or_refused():
    pairs = (
        (ChatRequest, CompletionCreateParamsStreaming),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming),
    )
    for request_type, openai_type in pairs:
        names = openai_type.__required_keys__ | openai_type.__optional_keys__
        others = names - {*request_type.model_fields, *request_type.unsupported}
        assert all(is_ignorable(name, "a value", "request") for name in others)


def test_models(server):
    cards = {card.id: card for card in server.client.models.list()}
    assert {"tiny", "org/alias", "phi"} <= cards.keys()
    assert server.client.models.retrieve("org/alias").max_model_len == 2**16
    assert server.chat("org/alias", HELLO).model == "org/alias"
    with pytest.raises(openai.NotFoundError, match="Did you mean 'tiny'") as caught:
        server.chat("tinny", HELLO)
    assert caught.value.code == "model_not_found"


def test_a_prediction_changes_only_the_usage(server):
    sentence = "the quick brown fox jumps over the lazy dog"
    extra = TOKENS | {"ignore_eos": False, "structured_outputs": {"choice": [sentence]}}
    fields = {"extra": extra, "max_tokens": 100}
    plain = server.chat("tiny", HELLO, **fields)
    assert plain.usage.completion_tokens_details is None
    tokens = plain.usage.completion_tokens
    for content, is_right in (([{"type": "text", "text": sentence}], True), ("12 34 56", False)):
        fields["prediction"] = {"type": "content", "content": content}
        response = server.chat("tiny", HELLO, **fields)
        assert response.choices[0].token_ids == plain.choices[0].token_ids
        details = response.usage.completion_tokens_details
        assert (0 < details.accepted_prediction_tokens <= tokens) == is_right
        assert is_right or details.rejected_prediction_tokens > 0
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(server.chat("tiny", HELLO, **fields, **options))
        assert joined(chunks) == sentence
        assert chunks[-1].usage.completion_tokens_details == details
    with pytest.raises(openai.BadRequestError, match="prediction must be"):
        server.chat("tiny", HELLO, prediction={"type": "file", "content": "a"})


def test_a_loop_ends_with_its_own_reason(server):
    """OpenAI's types do not have this reason, so the strict client cannot read it."""
    client = openai.OpenAI(base_url=server.client.base_url, api_key=KEY)
    detection = {"max_pattern_size": 4, "min_count": 5}
    extra = {"allowed_token_ids": [70], "repetition_detection": detection}
    response = client.chat.completions.create(model="tiny", messages=HELLO, extra_body=extra)
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == (
        "repetition",
        5,
    )


def test_chat_gives_the_tokens_of_transformers(server, long_context):
    images = [picture(90, 50), picture(40, 70, 1)]
    expected = Reference(long_context).answer(Case("Compare them.", images))
    messages = about(*images, question="Compare them.")
    response = server.chat("tiny", messages, extra=TOKENS, logprobs=True)
    choice = response.choices[0]
    assert response.prompt_token_ids == expected.prompt_token_ids
    assert (choice.token_ids, choice.finish_reason) == (expected.token_ids, "length")
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert logprobs == pytest.approx(expected.logprobs, abs=2e-3)


def test_many_turns_are_the_same_offline_whole_and_streamed(
    server, model, long_context, checkpoint_of
):
    messages = [
        {"role": "system", "content": "Be brief."},
        *about(photograph("coffee.png"), detail="low"),
        {"role": "assistant", "content": "A cup."},
        {"role": "user", "content": "Of what? <image> <|end|>"},
    ]
    sampling = {"n": 2, "seed": 3, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}
    extra = {"top_k": 20, "min_p": 0.01, "repetition_penalty": 1.1, "min_tokens": 4}
    folder = {"tiny": long_context, "phi": checkpoint_of("phi3_vision")}.get(model, model)
    with LLM(folder, dtype="float32") as llm:
        (offline,) = llm.chat(messages, SamplingParams(max_tokens=12, **sampling, **extra))

    fields = {"extra": extra | {"return_token_ids": True}, **sampling}
    whole = server.chat(model, messages, **fields)
    ChatCompletion.model_validate(whole.to_dict(), strict=True)
    assert whole.prompt_token_ids == offline.prompt_token_ids
    assert [c.token_ids for c in whole.choices] == [c.token_ids for c in offline.outputs]
    assert [c.message.content for c in whole.choices] == [c.text for c in offline.outputs]

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat(model, messages, **fields, **options)
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert [joined(chunks, n) for n in (0, 1)] == [c.text for c in offline.outputs]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)} and not last.choices
    usage, generated = last.usage, sum(len(c.token_ids) for c in offline.outputs)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        len(whole.prompt_token_ids),
        generated,
    )
    assert usage.total_tokens == usage.prompt_tokens + generated
    details = usage.prompt_tokens_details
    assert details.image_tokens == offline.num_image_tokens > 0
    assert details.cached_tokens == (usage.prompt_tokens - 1) // 16 * 16

    counted = server.post("/tokenize", {"model": model, "messages": messages}).json()
    assert (counted["tokens"], counted["count"]) == (offline.prompt_token_ids, usage.prompt_tokens)
    assert counted["image_tokens"] == counted["images"][0]["tokens"] == details.image_tokens


def test_emoji_cjk_and_a_stop_string_that_spans_tokens(server, model):
    text = "a 👩‍🚀 写真です\u2028é 🦊 the end 終わり!"
    fields = {"max_tokens": 200, "extra": {"structured_outputs": {"choice": [text]}}}
    whole = server.chat(model, HELLO, logprobs=True, **fields).choices[0]
    assert (whole.message.content, whole.finish_reason) == (text, "stop")
    assert b"".join(bytes(entry.bytes) for entry in whole.logprobs.content).decode() == text
    assert joined(server.chat(model, HELLO, stream=True, **fields)) == text

    fields["stop"] = ["🦊 the x", "e end 終"]
    cut = server.chat(model, HELLO, **fields).choices[0]
    assert (cut.message.content, cut.stop_reason) == (text.partition("e end")[0], "e end 終")
    assert joined(server.chat(model, HELLO, stream=True, **fields)) == cut.message.content


def test_a_stream_starts_before_generation_ends(server):
    with server.chat("tiny", HELLO, 60_000, {"ignore_eos": True}, stream=True) as stream:
        assert [next(stream).choices[0].finish_reason for _ in range(3)] == [None] * 3
    server.wait_until_idle("tiny")


def test_the_server_sent_event_format(server):
    body = {"model": "tiny", "messages": HELLO, "max_tokens": 300, "stream": True, **TOKENS}
    response = server.post("/v1/chat/completions", body)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert re.fullmatch(rb"(data: \{[ -~]+\}\n\n)+data: \[DONE\]\n\n", response.content)


@pytest.mark.parametrize("count", [0, 3])
def test_top_logprobs(server, long_context_llm, count):
    params = SamplingParams(temperature=2, seed=1, max_tokens=12, logprobs=count)
    expected = long_context_llm.chat(HELLO, params)[0].outputs[0]
    fields = {"temperature": 2, "seed": 1, "logprobs": True, "top_logprobs": count}
    whole = server.chat("tiny", HELLO, **fields).choices[0].logprobs.content
    chunks = server.chat("tiny", HELLO, stream=True, **fields)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in (whole, streamed):
        for entry, step, token in zip(entries, expected.logprobs, expected.token_ids, strict=True):
            assert entry.logprob == pytest.approx(step[token].logprob, abs=1e-3)
            best = sorted((top.logprob for top in step.values()), reverse=True)[:count]
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best, abs=1e-3)


def test_limits_on_the_length_and_the_defaults(server, long_context_llm):
    create = server.client.chat.completions.create
    assert (
        create(model="tiny", messages=HELLO, max_completion_tokens=3).usage.completion_tokens == 3
    )
    greedy = (
        long_context_llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=12))[0]
        .outputs[0]
        .text
    )
    for fields in ({}, {"top_p": 0, "temperature": 1}, {"top_p": 1, "user": "me", "tools": []}):
        assert server.chat("tiny", HELLO, **fields).choices[0].message.content == greedy
    assert len({choice.message.content for choice in server.chat("tiny", HELLO, n=3).choices}) == 3


def test_a_cache_salt_keeps_prefixes_apart(server):
    def cached(salt):
        response = server.chat("tiny", about(picture(70, 70, 8)), extra={"cache_salt": salt})
        return response.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(salt) for salt in "aba"] == [False, False, True]


def test_completions(server, long_context_llm):
    prompts = ["Once", "Twice upon"]
    params = SamplingParams(n=2, seed=7, max_tokens=9, ignore_eos=True, logprobs=2)
    offline = long_context_llm.generate(prompts, params)
    answers = [answer for output in offline for answer in output.outputs]
    fields = {"model": "tiny", "n": 2, "seed": 7, "max_tokens": 9, "extra_body": TOKENS}
    create = server.client.completions.create
    for given in (prompts, [output.prompt_token_ids for output in offline]):
        whole = create(prompt=given, logprobs=2, **fields)
        Completion.model_validate(whole.to_dict(), strict=True)
        assert [(choice.index, choice.text) for choice in whole.choices] == [
            (index, answer.text) for index, answer in enumerate(answers)
        ]
        assert whole.usage.total_tokens == len("OnceTwice upon") + 4 * 9
        total = sum(whole.choices[3].logprobs.token_logprobs)
        assert total == pytest.approx(answers[3].cumulative_logprob, abs=1e-3)
    texts = [""] * 4
    for chunk in create(prompt=prompts, stream=True, echo=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [prompts[n // 2] + answer.text for n, answer in enumerate(answers)]
    counted = server.post("/tokenize", {"model": "tiny", "prompt": "Once"}).json()
    assert counted["tokens"] == offline[0].prompt_token_ids


def test_tokenize_gives_the_grid_and_counts_what_does_not_fit(server):
    body = {"model": "phi", "messages": about(picture(640, 400))}
    (image,) = server.post("/tokenize", body).json()["images"]
    # With 16 crops the publisher scales it to 1344x840, and pads that to 1344x1008.
    assert (image["width"], image["height"], image["tiles"]) == (640, 400, 4 * 3 + 1)
    assert image["grids"] == [{"rows": 3, "columns": 4, "width": 1, "height": pytest.approx(1.2)}]
    counted = server.post("/tokenize", {"model": "tiny", "prompt": "a" * 70_000}).json()
    assert (counted["count"], counted["max_model_len"]) == (70_000, 2**16)


class Sighting(BaseModel):
    animal: str = Field(max_length=12)
    count: int = Field(ge=0, le=9)


def test_structured_output(server, model):
    messages = about(photograph("chelsea.png"), detail="low")
    parse = server.client.chat.completions.parse
    response = parse(model=model, messages=messages, response_format=Sighting, max_tokens=200)
    jsonschema.validate(
        json.loads(response.choices[0].message.content), Sighting.model_json_schema()
    )
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model=model, messages=messages, response_format=Sighting, max_tokens=3)
    extra = {"structured_outputs": {"regex": r"[0-9]{3}-[a-f]{2}"}}
    text = server.chat(model, messages, extra=extra).choices[0].message.content
    assert re.fullmatch(r"[0-9]{3}-[a-f]{2}", text)
    loose = server.chat(model, messages, response_format={"type": "json_object"})
    assert loose.choices[0].message.content.startswith("{")


def test_the_real_model_sees_the_picture(server, smolvlm):
    messages = about(photograph("chelsea.png"), question="Which animal is this?", detail="low")
    extra = {"structured_outputs": {"choice": [" Dog", " Cat", " Horse"]}}
    assert server.chat(SMOLVLM, messages, extra=extra).choices[0].message.content == " Cat"


def test_the_example(server, request):
    examples = request.config.rootpath / "examples"
    command = [sys.executable, examples / "openai_client.py", f"{server.url}/v1"]
    environment = os.environ | {"FOVEATE_API_KEY": KEY, "PYTHONUTF8": "1"}
    printed = subprocess.check_output(command, env=environment).decode()
    image = data_url((examples / "images/stop_sign.jpg").read_bytes())
    messages = about(image, question="What does the sign say?", detail="low")
    assert printed == server.chat("tiny", messages, 64).choices[0].message.content + "\n"
