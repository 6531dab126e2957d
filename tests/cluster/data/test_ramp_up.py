"""A replica's first batch runs alone."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

from foveate.cluster.data.ramp_up import RampUp


def test_the_first_batch_finishes_before_the_others_start():
    ramp = RampUp(is_on=True)
    together = threading.Barrier(3)

    def batch():
        with ramp.admitted(4):
            together.wait(20)

    with ThreadPoolExecutor(3) as threads:
        with ramp.admitted(1):
            others = [threads.submit(batch) for _ in range(3)]
            assert not wait(others, timeout=0.1).done
        assert [other.exception() for other in others] == [None] * 3
