import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveate.cluster.storage import Location
from tests.support.checkpoints.idefics3 import Case
from tests.support.jobs import PROMPT
from tests.support.pictures import encoded, picture
from tests.support.stores import s3_server
from tests.support.web import WebServer

IMAGES = {f"{n}.png": picture(40 + 9 * n, 70 - 5 * n, n) for n in range(7)}


@pytest.fixture(scope="session")
def files():
    return {name: encoded(image) for name, image in IMAGES.items()}


@pytest.fixture
def folder(files, tmp_path):
    (tmp_path / "images").mkdir()
    for name, content in files.items():
        (tmp_path / "images" / name).write_bytes(content)
    return tmp_path / "images"


@pytest.fixture(scope="session")
def texts(tiny_reference):
    """transformers' answer for each image, with the settings in `flags`."""
    answers = {n: tiny_reference.answer(Case(PROMPT, [image]), 4) for n, image in IMAGES.items()}
    decode = tiny_reference.processor.decode
    return {
        name: decode(answer.token_ids, skip_special_tokens=True) for name, answer in answers.items()
    }


@pytest.fixture
def flags(tiny):
    return ["--model", tiny, "--prompt", PROMPT, "--max-tokens", 4, "--ignore-eos"]


@pytest.fixture
def web(files):
    with WebServer(dict(files)) as server:
        yield server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as client:
        yield client


@pytest.fixture(params=["write", "info", "move"])
def stall_at(request, monkeypatch):
    """Starts an action, and stalls it before one storage call. Returns a function to resume it."""
    reached = threading.Event()
    resumed = threading.Event()
    method = getattr(Location, request.param)

    def stalling(*arguments):
        if threading.current_thread().name.startswith("stalled") and not reached.is_set():
            reached.set()
            resumed.wait(60)
        return method(*arguments)

    def start(action):
        future = ThreadPoolExecutor(1, "stalled").submit(action)
        assert reached.wait(60)
        return lambda: (resumed.set(), future.result())

    monkeypatch.setattr(Location, request.param, stalling)
    return start
