"""What a batch job reports when one of its Ray Data tasks raises."""

import pytest
import ray
from ray.exceptions import RayError

from foveate.cluster.ray_utils import error_message


def test_the_cause_is_reported_and_not_rays_advice_on_retries(cpu_node):
    def fail(batch):
        raise TypeError("no such argument")

    with cpu_node.job():
        dataset = ray.data.range(1)
        dataset.context.raise_original_map_exception = True  # as in a batch job
        with pytest.raises(RayError) as caught:
            dataset.map_batches(fail).materialize()
    assert error_message(caught.value) == "TypeError: no such argument"
