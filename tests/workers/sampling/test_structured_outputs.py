"""Structured output and other constraints, offline. jsonschema and `re` are the judges."""

import json
import re

import jsonschema
import pytest
from pydantic import BaseModel

from foveate import LLM, LLMImagePredictor, RequestError, SamplingParams, StructuredOutputsParams
from tests.support.answers import greedy
from tests.support.checkpoints.recipes import CARRIED
from tests.support.pictures import encoded, picture

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["猫", "dog", None]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "kind", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": -5, "maximum": 40}},
}


def answers(llm, n=8, **fields):
    params = SamplingParams(**{"n": n, "seed": 0, "max_tokens": 400} | fields)
    return llm.generate("Answer:", params, use_tqdm=False)[0].outputs


def ids(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def check_forms(llm):
    for answer in answers(llm, structured_outputs={"json": SCHEMA}):
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(answer.text), SCHEMA)
    pattern = r"(é|🦊| x){2}\d{1,3}".replace(r"\d", "[0-9]")
    assert all(
        re.fullmatch(pattern, a.text) for a in answers(llm, structured_outputs={"regex": pattern})
    )


@pytest.mark.parametrize("recipe", sorted(p.name for p in CARRIED.iterdir() if p.is_dir()))
def test_every_familys_tokenizer(checkpoint_of, recipe):
    with LLM(checkpoint_of(recipe)) as llm:
        check_forms(llm)


def test_the_transformers_backend(tiny):
    with LLM(tiny, model_impl="transformers") as llm:
        check_forms(llm)


def test_preemption_and_neighbours_change_nothing(tiny, tiny_llm):
    params = SamplingParams(n=4, seed=0, max_tokens=300, structured_outputs={"json": SCHEMA})
    expected = [answer.text for answer in tiny_llm.generate("Answer:", params)[0].outputs]
    with LLM(tiny, dtype="float32", kv_cache_memory_bytes=40_000, block_size=4) as llm:
        own, plain = llm.generate(["Answer:", "Hi"], [params, greedy(100)])
        assert llm._engine.stats().values["num_preemptions"]
    assert [answer.text for answer in own.outputs] == expected
    assert plain.outputs[0].text == tiny_llm.generate("Hi", greedy(100))[0].outputs[0].text


def test_choices_that_share_a_start_or_look_like_syntax(tiny_llm):
    choices = ["a", "ab", '"|\\\n', "<end_of_utterance>", ".*", "\x7f🦊"]
    wanted = StructuredOutputsParams(choice=choices)
    given = answers(tiny_llm, 200, structured_outputs=wanted, temperature=100)
    assert {answer.text for answer in given} == set(choices)


@pytest.mark.parametrize("grammar", ['root ::= "x" [0-9] "y"', 'start: "x" /[0-9]/ "y"'])
def test_a_grammar(tiny_llm, grammar):
    given = answers(tiny_llm, structured_outputs={"grammar": grammar})
    assert all(re.fullmatch("x[0-9]y", answer.text) for answer in given)


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
@pytest.mark.parametrize("own_settings", [{}, {"x-guidance": {"whitespace_pattern": r"\s+"}}])
def test_whitespace_is_bounded(tiny_llm, blank, own_settings):
    bias = {ids(tiny_llm, " ")[0]: 50, ids(tiny_llm, blank)[0]: 100}
    wanted = {"json": SCHEMA | own_settings}
    (answer,) = answers(tiny_llm, 1, structured_outputs=wanted, logit_bias=bias, max_tokens=500)
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert 0 < max(map(len, re.findall(r"\s+", answer.text))) <= 21


@pytest.mark.parametrize("compact", [{"disable_any_whitespace": True}, {"whitespace_pattern": ""}])
def test_options_for_json(tiny_llm, compact):
    class Flags(BaseModel):
        properties: bool

    bias = dict.fromkeys(ids(tiny_llm, " ,"), 100)
    tight = {"json": Flags, "disable_additional_properties": True, **compact}
    (answer,) = answers(tiny_llm, 1, structured_outputs=tight, logit_bias=bias)
    assert re.fullmatch(r'\{"properties":(true|false)\}', answer.text)


def test_an_answer_that_is_cut_short_is_marked(tiny_llm):
    def ending(**fields):
        (answer,) = answers(tiny_llm, 1, structured_outputs={"choice": ["abcd"]}, **fields)
        return answer.text, answer.finish_reason

    assert ending(max_tokens=4) == ending(min_tokens=9) == ("abcd", "stop")
    assert ending(max_tokens=3) == ("abc", "length")
    assert ending(stop="bc") == ending(stop_token_ids=ids(tiny_llm, "b")) == ("a", "length")


def test_a_bad_grammar_fails_alone(tiny_llm):
    params = [SamplingParams(structured_outputs={"regex": r}) for r in ("[", "ok")]
    bad, good = tiny_llm.generate(["Hi", "Hi"], params)
    assert "cannot be followed" in bad.error and good.outputs[0].text == "ok"
    with pytest.raises(RequestError, match="cannot be followed"):
        answers(tiny_llm, structured_outputs={"json": {"$ref": "http://127.0.0.1:1/schema"}})


def chain(length):
    links = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    "wanted",
    [
        {"json": chain(2000)},
        {
            "grammar": "start: a0\n"
            + "".join(f"a{n}: a{n + 1}\n" for n in range(8000))
            + 'a8000: "x"'
        },
        {"regex": "a?" * 60_000},
    ],
    ids=["schema", "grammar", "regex"],
)
def test_what_would_crash_or_stall_the_compiler_fails_alone(tiny_llm, wanted):
    params = [
        SamplingParams(max_tokens=60, structured_outputs=own)
        for own in (wanted, {"json": chain(30)})
    ]
    bad, good = tiny_llm.generate(["Hi", "Hi"], params)
    assert "too deep or too large" in bad.error and good.outputs[0].text.startswith("[")


def test_rows_of_a_batch(tiny):
    wanted = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
    predictor = LLMImagePredictor(tiny, prompt="What?", sampling_params={"response_format": wanted})
    (text,) = predictor({"bytes": [encoded(picture(30, 20))]})["generated_text"].to_pylist()
    jsonschema.validate(json.loads(text), SCHEMA)


def test_allowed_token_ids(tiny_llm):
    given = answers(tiny_llm, allowed_token_ids=ids(tiny_llm, "xyz"), max_tokens=20)
    assert set("".join(answer.text for answer in given)) == set("xyz")
    only_the_end = [tiny_llm.get_tokenizer().eos_token_id]
    assert answers(tiny_llm, 1, allowed_token_ids=only_the_end, min_tokens=3)[0].text == ""


def test_bad_words(tiny_llm):
    fields = {
        "logit_bias": dict.fromkeys(ids(tiny_llm, "ab"), 100),
        "max_tokens": 40,
        "temperature": 3,
    }
    assert any("aba" in answer.text for answer in answers(tiny_llm, **fields))
    texts = [answer.text for answer in answers(tiny_llm, bad_words=["aba"], **fields)]
    assert any("ab" in text for text in texts) and not any("aba" in text for text in texts)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regexp": "a"}}, "Did you mean 'regex'"),
        ({"structured_outputs": {"choice": "ab"}}, "list of strings"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"json": "[" * 10**5}}, "nests"),
        ({"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "only to JSON"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "one"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "must be"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "must be"),
        ({"allowed_token_ids": []}, "empty"),
    ],
    ids=range(12),
)
def test_a_mistake(fields, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**fields)
