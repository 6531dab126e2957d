"""A replica's first batch runs alone, then two more, and then all."""

import threading

from foveate.cluster.data.ramp_up import RampUp
from tests.support.clusters import wait_until


def test_the_first_batches_finish_before_the_others_start():
    ramp = RampUp(is_on=True)
    may_finish = [threading.Event() for _ in range(6)]
    events = []

    def batch(number):
        with ramp.admitted():
            events.append(number)
            may_finish[number].wait(60)
            events.append("finished")

    for number in range(6):
        threading.Thread(target=batch, args=[number], daemon=True).start()
        wait_until(lambda number=number: ramp._arrived > number)
    for number, count in [(0, 4), (1, 8)]:
        may_finish[number].set()
        wait_until(lambda count=count: len(events) >= count)
    assert events[:2] == [0, "finished"] and set(events[2:4]) == {1, 2}
    assert events[4] == "finished" and set(events[5:]) == {3, 4, 5}
    for event in may_finish:
        event.set()
