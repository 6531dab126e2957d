"""A PDF that crashes, hangs or fills memory fails alone, and a large one is read only once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.support.costly_requests import slow_pdf
from foveate import RequestError
from foveate.processors.cost import CostMeter, Interrupted
from foveate.processors.errors import ErrorCode
from foveate.processors.media.images import open_image
from foveate.processors.media.pages import Page
from foveate.processors.media.pdf.pdfium_pool import POOL
from foveate.processors.media.pdf.reader import one_prompt
from foveate.processors.media.sources import ImageLimits
from tests.support.clusters import wait_until
from tests.support.pdfs import pdf, text_at, text_pdf

LIMITS = ImageLimits()


@pytest.fixture(autouse=True)
def no_idle_workers():
    POOL.close()


def workers(parent=None):
    children = psutil.Process(parent).children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if "pdfium_worker" in " ".join(child.cmdline())]


def read(document, number=1, limits=LIMITS):
    opened = open_image(Page(document, number, 72), limits)
    opened.decode()
    return opened.read_text()


def wait_until_busy(worker):
    wait_until(lambda: worker.cpu_times().user > 0.4)


@pytest.mark.parametrize(
    ("make", "limits", "message"),
    [
        (slow_pdf, ImageLimits(page_seconds=0.3), "over 0.3 seconds"),
        (lambda: pdf(b"0 0 1 1 re f " * 2**21), ImageLimits(memory_bytes=2**24), "bytes of memory"),
    ],
    ids=["time", "memory"],
)
def test_a_page_over_a_limit_fails_alone(make, limits, message):
    with pytest.raises(RequestError, match=f"page 1 of.*{message}") as refused:
        read(make(), limits=limits)
    assert refused.value.code is ErrorCode.DOCUMENT_TOO_LARGE
    assert not workers()
    assert read(text_pdf("Next"), limits=limits) == "Next"


def test_the_pages_of_one_prompt_share_a_time_limit():
    content = slow_pdf(fills=20, pages=5000)
    with one_prompt(), pytest.raises(RequestError, match="seconds in all"):
        for number in range(1, 5001):
            read(content, number, ImageLimits(page_seconds=0.15))


def test_a_slow_page_delays_no_other_and_its_crash_is_its_own():
    opened = open_image(Page(slow_pdf(), 1), ImageLimits(page_seconds=600))
    (worker,) = workers()
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(opened.decode)
        wait_until_busy(worker)
        assert read(text_pdf("Other")) == "Other" and not slow.done()
        worker.send_signal(signal.SIGSEGV)
        with pytest.raises(RequestError, match="PDFium crashed: Segmentation") as refused:
            slow.result()
    assert refused.value.code is ErrorCode.INVALID_DOCUMENT


def test_a_worker_that_died_while_idle_fails_nothing():
    read(text_pdf("One"))
    (worker,) = workers()
    worker.kill()
    wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert read(text_pdf("Two")) == "Two"


@pytest.mark.parametrize("is_abort", [True, False], ids=["abort", "lane"])
def test_an_abort_or_a_lanes_limit_stops_the_subprocess(is_abort):
    opened = open_image(Page(slow_pdf(), 1), ImageLimits(page_seconds=600))
    aborted = threading.Event()
    if is_abort:
        threading.Timer(0.2, aborted.set).start()
    meter = CostMeter(1000 if is_abort else 0.2, aborted.is_set)
    with meter.running(), pytest.raises(Interrupted):
        opened.decode()
    assert not workers()


def test_threads_get_their_own_pages():
    documents = [text_pdf(*(f"{d}.{p}" for p in range(4))) for d in range(6)]
    cases = [(d, p) for p in range(4) for d in range(6)]
    with ThreadPoolExecutor(3) as threads:
        texts = list(threads.map(lambda case: read(documents[case[0]], case[1] + 1), cases))
    assert texts == [f"{d}.{p}" for d, p in cases]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_process_leaves_its_parents_worker_alone():
    read(text_pdf("One"))
    before = workers()

    def in_child():
        os._exit(not (read(text_pdf("Two")) == "Two" and workers()))

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert read(text_pdf("One")) == "One" and workers() == before


def test_a_worker_ends_with_its_parent(tmp_path):
    (tmp_path / "a.pdf").write_bytes(text_pdf("One"))
    program = (
        "import sys; from foveate.processors.media.pages import ImageLimits, count_pages;"
        "print(count_pages(sys.argv[1], ImageLimits()), flush=True); input()"
    )
    command = [sys.executable, "-c", program, tmp_path / "a.pdf"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"1\n"
        (worker,) = workers(parent.pid)
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of the bytes read")
@pytest.mark.parametrize("by_path", [True, False], ids=["path", "bytes"])
def test_a_long_document_is_not_read_or_sent_again_for_each_page(by_path, tmp_path, monkeypatch):
    content = pdf(*(text_at(9, 9, str(n)) + b" " * 4000 for n in range(1, 2001)))
    path = tmp_path / "long.pdf"
    path.write_bytes(content)
    document = path if by_path else content
    assert read(document, 1999) == "1999"
    (worker,) = workers()
    sent = []
    send = POOL._idle[0]._exchange
    monkeypatch.setattr(POOL._idle[0], "_exchange", lambda r: sent.append(repr(r)) or send(r))
    processes = (worker, psutil.Process())
    before = sum(process.io_counters().read_chars for process in processes)
    for number in (1999, 5, 2000, 1000):
        assert read(document, number) == str(number)
    assert sum(process.io_counters().read_chars for process in processes) - before < 10**6
    assert 0 < sum(map(len, sent)) < 10**4 and workers() == [worker]
