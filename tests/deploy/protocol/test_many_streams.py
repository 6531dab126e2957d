"""Enough streams that their deltas take the relay, and a response larger than gRPC's default."""

from concurrent.futures import ThreadPoolExecutor

from foveate import SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
STREAMS = 12


def test_concurrent_streams_have_the_offline_answer(server, long_context_llm):
    def read(_):
        stream = server.chat(
            "tiny", HELLO, 300, {"ignore_eos": True, "return_token_ids": True}, stream=True
        )
        return [token for chunk in stream for token in chunk.choices[0].token_ids]

    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    expected = long_context_llm.chat(HELLO, params)[0].outputs[0].token_ids
    with ThreadPoolExecutor(STREAMS) as threads:
        answers = list(threads.map(read, range(STREAMS)))
    assert [(len(answer), answer[:100]) for answer in answers] == [(300, expected)] * STREAMS
    assert "receive_deltas" not in server.log


def test_a_response_of_more_than_four_megabytes(server):
    body = {"model": "tiny", "messages": HELLO, "n": 16, "max_tokens": 260, "ignore_eos": True}
    response = server.post("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20})
    assert response.status_code == 200
    assert len(response.content) > 2**22
