"""Video over HTTP: the parts of a request, and the gateway's limits and access rules for them."""

import asyncio
import base64

import openai
import pytest
from PIL import Image
from pydantic import ValidationError

from foveate import LLM, SamplingParams
from foveate.deploy.config import ServerConfig
from foveate.deploy.gateway.media import MediaLoader
from foveate.deploy.protocol.errors import ApiError
from foveate.deploy.protocol.requests import ChatRequest
from foveate.processors.prompt_parsing import parse_messages
from foveate.processors.prompts import VideoInput
from tests.support.pictures import encoded
from tests.support.server import Server
from tests.support.video_cases import save_checkpoint
from tests.support.videos import encode, moving_frames
from tests.support.web import WebServer

FRAMES = moving_frames(30)
CLIP = encode(FRAMES)
FILES = {"clip": CLIP, **{str(n): encoded(Image.fromarray(FRAMES[n])) for n in range(2)}}
ALLOWED = "127.0.0.2"


def video(url, **fields):
    return {"type": "video_url", "video_url": {"url": url}, **fields}


def messages(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]


def through_gateway(*parts, **options):
    """The videos that a replica would get."""
    settings = {"models": [{"model": "any", **options}], "allowed_media_networks": ALLOWED}
    config = ServerConfig.parse(settings)
    body = ChatRequest.model_validate({"messages": messages(*parts)})

    async def gather():
        media = MediaLoader(config)
        try:
            return await media.gather(body.media_urls, config.models[0].options, lambda _: None)
        finally:
            await media.fetcher.aclose()

    (chat,) = body.prompts(asyncio.run(gather()))
    return parse_messages(chat)[0].parts[:-1]


@pytest.fixture
def web():
    with WebServer(FILES, ALLOWED) as server:
        yield server


def test_the_gateway_downloads_videos_and_frames(web):
    assert through_gateway(
        video(f"{web.url}/clip", fps=1),
        {"type": "video", "video": f"{web.url}/clip"},
        {"type": "video", "video": [f"{web.url}/0", f"{web.url}/1"]},
    ) == [
        VideoInput(CLIP, None, {"fps": 1}),
        VideoInput(CLIP),
        VideoInput([FILES["0"], FILES["1"]]),
    ]
    assert through_gateway(video(f"{web.url}/clip"), max_image_bytes=10)
    with pytest.raises(ApiError, match="--max-video-bytes"):
        through_gateway(video(f"{web.url}/clip"), max_video_bytes=10)
    with pytest.raises(ApiError, match="5 videos, and the limit is 4"):
        through_gateway(*[video(f"{web.url}/clip")] * 5)


def test_videos_and_frames_have_the_access_rules_of_images(tmp_path):
    with WebServer(FILES) as private:
        for url, cause in [
            (f"{private.url}/clip", "private, loopback"),
            (tmp_path.as_uri(), "reads no local files"),
            (str(tmp_path), "must be http"),
        ]:
            for part in (video(url), {"type": "video", "video": [url]}):
                with pytest.raises(ApiError, match=cause):
                    through_gateway(part)
        assert not private.hits


@pytest.mark.parametrize(
    "part",
    [
        video("a", pages="1"),
        {"type": "image_url", "image_url": "a", "fps": 1},
        {"type": "video_url", "video_url": {"url": "a", "fps": 1}},
        {"type": "video_url", "video_url": None},
        {"type": "video", "video": []},
    ],
)
def test_a_malformed_part_is_refused(part):
    with pytest.raises(ValidationError):
        ChatRequest.model_validate({"messages": messages(part)})


@pytest.mark.slow
def test_the_server_answers_as_llm_does(web, tmp_path):
    model = save_checkpoint("qwen3_vl", tmp_path / "model")
    parts = [
        video(f"data:video/mp4;base64,{base64.b64encode(CLIP).decode()}"),
        video(f"{web.url}/clip", num_frames=2),
        {"type": "video", "video": [f"{web.url}/0", f"{web.url}/1"]},
    ]
    with LLM(model) as llm:
        params = SamplingParams(temperature=0, max_tokens=4)
        expected = llm.chat([messages(part) for part in parts], params, use_tqdm=False)
    settings = {"models": [str(model)], "allowed_media_networks": [ALLOWED]}
    with Server(tmp_path, settings=settings) as server:

        def ask(part):
            create = server.client.chat.completions.create
            return create(model=str(model), messages=messages(part), temperature=0, max_tokens=4)

        with pytest.raises(openai.BadRequestError, match="damaged"):
            ask(video(f"data:video/mp4;base64,{base64.b64encode(CLIP[:500]).decode()}"))
        for part, output in zip(parts, expected, strict=True):
            reply = ask(part)
            assert reply.usage.prompt_tokens == len(output.prompt_token_ids)
            assert reply.choices[0].message.content == output.outputs[0].text
        counted = server.post("/tokenize", {"messages": messages(parts[1])}).json()
        assert counted["videos"] == [{"width": 64, "height": 48, "tokens": 48, "frames": 2}]
