"""Many clients at once, some with bad requests and some that disconnect."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from foveate import SamplingParams
from tests.support.pictures import encoded, picture
from tests.support.server import Server, about, data_url

REQUESTS = 2000
CLIENTS, ROUNDS, TOKENS = 32, 4, 16
SIDES = (1, 20, 64, 200, 640)


@pytest.fixture
def server(tmp_path, long_context):
    """Its caches are small, so that filling them does not count as a leak."""
    model = {
        "model": str(long_context),
        "served_model_name": "tiny",
        "dtype": "float32",
        "kv_cache_memory_bytes": 2**25,
        "mm_processor_cache_gb": 0.001,
        "image_memory_bytes": 2**26,  # the cache of processed images takes 1/16
        "num_threads": 1,
    }
    # Otherwise glibc raises this threshold, and keeps the memory of freed request bodies.
    environment = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
    with Server(tmp_path, settings={"models": [model]}, environment=environment) as server:
        yield server


def messages_of(number):
    rng = random.Random(number)
    sizes = [(rng.choice(SIDES), rng.choice(SIDES)) for _ in range(rng.choice((0, 1, 1, 1, 2)))]
    return about(*(picture(*size, rng.randrange(300)) for size in sizes), question=f"{number}?")


def bad_request(server, number):
    cut = data_url(encoded(picture(99, 99), "JPEG")[:900])
    fields = [
        {"messages": about(cut)},
        {"messages": about(data_url(b"%PDF-1.7")), "stream": True},
        {"messages": about(question="a" * 70_000)},
        {"messages": messages_of(number), "top_p": 7},
        {"messages": messages_of(number), "extra": {"structured_outputs": {"regex": "("}}},
    ]
    with pytest.raises(openai.BadRequestError):
        server.chat("tiny", **fields[number // 10 % len(fields)])


def disconnect(server, number):
    fields = {"max_tokens": 60_000, "ignore_eos": True, "stream": number % 20 < 10}
    connection = server.begin("tiny", messages_of(number), **fields)
    time.sleep(random.Random(number).choice((0, 0.01, 0.1, 0.5)))
    connection.close()


def send(server, number):
    """The tokens of a good request."""
    if number % 10 < 2:
        return (bad_request, disconnect)[number % 10](server, number)
    extra, stream = {"ignore_eos": True, "return_token_ids": True}, number % 3 == 0
    response = server.chat("tiny", messages_of(number), TOKENS, extra, stream=stream)
    return [n for part in (response if stream else [response]) for n in part.choices[0].token_ids]


def assert_equals_offline(llm, answers):
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=2)
    outputs = llm.chat([messages_of(number) for number in answers], params, use_tqdm=False)
    for tokens, output in zip(answers.values(), outputs, strict=True):
        steps = [[top.logprob for top in step.values()] for step in output.outputs[0].logprobs]
        tie = next((n for n, (best, second) in enumerate(steps) if best - second < 1e-4), TOKENS)
        assert len(tokens) == TOKENS and tokens[:tie] == output.outputs[0].token_ids[:tie]


@pytest.mark.slow
def test_soak(server, long_context_llm):
    def server_errors():
        samples = server.samples("http_responses_total")
        return sum(sample.value for sample in samples if sample.labels["status"] >= "500")

    processes = [*server.replicas("tiny"), *server.replicas("gateway"), *server.processes("Proxy")]
    answers, memory, errors = {}, [], server_errors()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, REQUESTS, REQUESTS // ROUNDS):
            numbers = range(first, first + REQUESTS // ROUNDS)
            answers |= zip(numbers, pool.map(lambda n: send(server, n), numbers), strict=True)
            server.wait_until_idle("tiny")  # so every KV block is free
            memory.append(sum(process.memory_full_info().uss for process in processes) / 2**20)
    print("MiB after each round:", [round(size) for size in memory])
    assert len(processes) == 3 and server_errors() == errors
    good = {number: tokens for number, tokens in answers.items() if tokens is not None}
    assert len(good) == REQUESTS * 8 // 10
    assert_equals_offline(long_context_llm, good)
    # The bodies of the second half alone are about 100 MiB.
    assert memory[-1] - memory[1] < 40
