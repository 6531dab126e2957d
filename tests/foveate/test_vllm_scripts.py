"""Scripts in the shapes of vLLM's vision and streaming examples, with only the imports changed."""

import asyncio
from dataclasses import asdict, replace

import pytest

from foveate import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineArgs,
    RequestError,
    RequestOutputKind,
    fetch_image,
)
from tests.support.answers import greedy
from tests.support.checkpoints.idefics3 import few_cases
from tests.support.clusters import wait_until
from tests.support.pictures import encoded
from tests.support.server import data_url
from tests.support.web import WebServer


@pytest.fixture(scope="module")
def engine(tiny):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny, dtype="float32"))
    yield engine
    engine.shutdown()


def collect(outputs):
    async def run():
        return [output async for output in outputs]

    return asyncio.run(run())


def test_single_image_inference(tiny, tiny_cases, caplog):
    args = EngineArgs(
        model=str(tiny),
        max_model_len=400,
        max_num_seqs=2,
        enforce_eager=True,
        dtype="float32",
        limit_mm_per_prompt={"image": 1},
    )
    args.limit_mm_per_prompt = {"image": 0, "video": 0, "audio": 0} | args.limit_mm_per_prompt
    with LLM(**asdict(args) | {"seed": 0, "mm_processor_cache_gb": 0}) as llm:
        case = tiny_cases[0]
        (image,) = case.prompt["multi_modal_data"]["image"]
        inputs = {
            "prompt": case.prompt["prompt"],
            "multi_modal_data": {"image": image},
            "multi_modal_uuids": {"image": "uuid_0"},
        }
        for output in llm.generate([inputs] * 2, sampling_params=case.params, lora_request=None):
            case.check(output)
    assert "is not needed" not in caplog.text


def test_multi_image_inference(tiny, tiny_cases):
    case = few_cases()[2]
    expected = tiny_cases[2]
    args = EngineArgs(tiny, dtype="float32", limit_mm_per_prompt={"image": 2})
    files = {"a.png": encoded(case.images[0])}
    with WebServer(files) as web, LLM.from_engine_args(args) as llm:
        urls = [f"{web.url}/a.png", data_url(case.images[1])]
        data = {"image": [fetch_image(url) for url in urls]}
        prompt = {"prompt": expected.prompt["prompt"], "multi_modal_data": data}
        expected.check(llm.generate(prompt, sampling_params=expected.params)[0])
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": case.question}]}]
        expected.check(llm.chat(messages, sampling_params=expected.params, chat_template=None)[0])


def test_engine_args_refuse_an_unknown_name_and_hide_the_token():
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        EngineArgs(max_model_length=1)
    args = replace(EngineArgs(hf_token="a secret"), seed=3)
    with pytest.raises(TypeError, match="no option 'sede'"):
        args.sede = 1
    assert "a secret" not in repr(args)
    assert (args.hf_token, args.seed) == ("a secret", 3)


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_streaming(engine, tiny_cases, kind):
    case = tiny_cases[0]
    params = replace(case.params, output_kind=kind, n=2)
    outputs = collect(engine.generate(request_id="own", prompt=case.prompt, sampling_params=params))
    assert {output.request_id for output in outputs} == {"own"}
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    if kind == RequestOutputKind.DELTA:
        pieces = [one for output in outputs for one in output.outputs if one.index == 1]
        assert [token for one in pieces for token in one.token_ids] == case.token_ids
    else:
        case.check(outputs[-1])
        assert len(outputs) == 1 or kind == RequestOutputKind.CUMULATIVE


def test_abort_cancellation_and_errors(engine):
    assert isinstance(engine, AsyncLLM)
    long = greedy(500, n=16)

    async def run():
        aborted = engine.generate("a", long, "1")
        closed = engine.generate("b", long, "2")
        await anext(aborted)
        await anext(closed)
        with pytest.raises(ValueError, match="still running"):
            await anext(engine.generate("c", long, "1"))
        handle = engine._handles["2"]
        await closed.aclose()
        await engine.abort(["1", "unknown"])
        *_, last = [output async for output in aborted]
        assert last.finished
        assert {one.finish_reason for one in (*last.outputs, *handle.output.outputs)} == {"abort"}
        with pytest.raises(RequestError, match="image tags"):
            await anext(engine.generate("<image>", long, "1"))

    asyncio.run(run())
    wait_until(lambda: not engine._engine.core.has_work)
    assert collect(engine.generate("a", greedy(1), "1"))[-1].finished


def test_an_id_is_free_once_its_request_is_aborted(engine):
    async def run():
        first = engine.generate("a", greedy(500, n=16), "1")
        await anext(first)
        await engine.abort("1")
        second = engine.generate("a", greedy(20), "1")
        outputs = [await anext(second)]
        await first.aclose()
        outputs += [output async for output in second]
        assert outputs[-1].outputs[0].finish_reason == "length"

    asyncio.run(run())
    assert not engine._handles


def test_arguments_of_the_wrong_type_are_named(engine):
    with pytest.raises(TypeError, match="sampling_params must be"):
        collect(engine.generate("a", {"max_tokens": 1}, "1"))
    with pytest.raises(TypeError, match="lora_request must be"):
        collect(engine.generate("a", None, "1", lora_request={"lora_path": "a"}))
