"""A costly request delays no cheaper one in preprocessing, and an abort stops it."""

import base64
import contextlib
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from foveate import RequestError, SamplingParams
from foveate.processors.cost import CostMeter, Interrupted
from foveate.processors.media.pixel_budget import PixelBudget, total_bytes
from foveate.processors.media.sources import ImageLimits, resolve_source
from foveate.workers.config.options import EngineOptions
from foveate.workers.startup import start_local_engine
from tests.support.answers import greedy
from tests.support.clusters import wait_until
from tests.support.pictures import picture


class SlowImage(Image.Image):
    """Claims a size, and takes until `may_finish` is set to decode."""

    def __init__(self, side, may_finish):
        super().__init__()
        self._mode = "RGB"
        self._size = (side, side)
        self.may_finish = may_finish
        self.decodes = 0

    def load(self):
        if self._im is None:
            self.decodes += 1
            assert self.may_finish.wait(60)
            self._size = (8, 8)
            self.im = Image.new("RGB", self._size).im
        return super().load()


def about(*images):
    return {"prompt": "<image>" * len(images) + "?", "multi_modal_data": {"image": list(images)}}


@pytest.fixture
def may_finish():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture(scope="module")
def engine(tiny):
    options = EngineOptions.parse({"model": tiny, "max_prompt_pixels": 1_100_000_000})
    with contextlib.closing(start_local_engine(options)) as engine:
        yield engine


def preprocessing(engine):
    return engine.stats().values["num_requests_preprocessing"]


def test_huge_images_delay_no_smaller_one_and_an_abort_stops_them(engine, may_finish):
    images = [[SlowImage(15_900, may_finish) for _ in range(4)] for _ in range(20)]
    handles = [engine.submit(about(*four), greedy(1)) for four in images]
    wait_until(lambda: any(four[0].decodes for four in images))
    for smaller in ("Hi", about(picture(60, 60)), about(Image.new("RGB", (4000, 3000)))):
        assert engine.submit(smaller, greedy(1)).future.result(30).error is None
    for handle in handles:
        engine.abort(handle)
    wait_until(lambda: preprocessing(engine) == 1)  # those that waited for memory have left
    may_finish.set()
    wait_until(lambda: preprocessing(engine) == 0)
    assert sum(image.decodes for four in images for image in four) == 1


@pytest.mark.parametrize(
    ("prompt", "group_size"), [("a " * 50_000, 1), ("a " * 200, 128)], ids=["long", "many"]
)
def test_much_text_delays_no_short_prompt(engine, may_finish, monkeypatch, prompt, group_size):
    family = engine.processor.family
    tokenize = family.tokenize
    monkeypatch.setattr(
        family,
        "tokenize",
        lambda text, *_, **__: (text == "Hi" or may_finish.wait(60)) and tokenize("Hi"),
    )
    handles = [engine.submit(prompt, greedy(1), group_size=group_size) for _ in range(20)]
    assert engine.submit("Hi", greedy(1)).future.result(30).error is None
    assert not any(handle.future.done() for handle in handles)
    may_finish.set()
    assert all(handle.result().error is None for handle in handles)


def test_too_many_pixels_in_all_are_refused_before_any_is_decoded(engine, may_finish):
    images = [SlowImage(15_900, may_finish) for _ in range(5)]
    with pytest.raises(RequestError, match=r"1,264,050,000 pixels in all.*max_prompt_pixels"):
        engine.submit(about(*images), greedy(1)).result()
    assert not any(image.decodes for image in images)


def test_an_escaped_data_url_takes_little_more_memory_than_its_size():
    content = bytes(range(256)) * 600
    url = "data:image/png;base64,\n" + "".join(f"%{n:02X}" for n in base64.b64encode(content))
    tracemalloc.start()
    try:
        assert resolve_source(url, ImageLimits()).content == content
        assert tracemalloc.get_traced_memory()[1] < 8 * len(url)
    finally:
        tracemalloc.stop()


def test_a_long_gbnf_grammar_is_converted_in_another_process(engine, monkeypatch):
    def answer(grammar):
        params = SamplingParams(structured_outputs={"grammar": f"# {'-' * 1000}\n{grammar}"})
        return engine.submit("Hi", params).result().outputs[0].text

    monkeypatch.setattr("llguidance.grammar_from", lambda *_: 1 / 0)
    assert answer('root ::= "xy"') == "xy"
    with pytest.raises(RequestError, match=r"malformed.*GBNF"):
        answer("root ::= missing")


def test_the_budget_holds_and_a_large_image_is_not_starved():
    budget = PixelBudget(6400)
    order = []

    def take(size):
        with budget.hold(size):
            order.append(size)

    with ThreadPoolExecutor(2) as pool, budget.hold(3000):
        pool.submit(take, 6400)
        wait_until(lambda: budget._pools[-1].waiters)
        pool.submit(take, 1000)  # it would fit now, but came later
        with budget.hold(800), budget.hold(100):
            polls = iter([False, True])
            with CostMeter(1, lambda: next(polls)).running(), pytest.raises(Interrupted):
                take(1)
        assert not order
    assert order == [6400, 1000]
    assert total_bytes(6400) == 6400 + 800 + 100 + 400
