"""A folder's sampling parameters, when another version of Foveate resumes it."""

import json

import pytest

from foveate.cluster.batch.output.record import check_same, with_defaults
from foveate.cluster.batch.spec import JobModel
from tests.support.clusters import ROOT
from tests.support.jobs import spec_of
from tests.support.remote import edit

_RELEASED = ROOT / "tests/compatibility/dc6f1cd/batch/choices/_foveate.json"


def resume(model, stored_params, **flags):
    """The parameters with which a job goes on, if its record has `stored_params`."""
    spec = spec_of(model, "images", "out", sampling=flags)
    stored = with_defaults(
        JobModel(spec, None).record(spec.input) | {"sampling_params": stored_params}
    )
    job = JobModel(spec, stored)
    check_same(stored, job.record(spec.input), spec.output)
    return job.sampling.params


@pytest.fixture
def greedy():
    """As the first release recorded them."""
    return json.loads(_RELEASED.read_text())["sampling_params"]


def test_a_job_of_the_first_release_keeps_its_defaults(tiny_copy, greedy, caplog):
    keys = {"do_sample": True, "temperature": 1e-6, "min_new_tokens": 2, "stop_strings": "."}
    edit(tiny_copy / "generation_config.json", **keys)
    stored = greedy | {"temperature": 0.01, "max_tokens": 9}
    params = resume(tiny_copy, stored, max_tokens=9)
    assert (params.temperature, params.top_k, params.min_tokens, params.stop) == (0.01, 0, 0, [])
    assert "top_k was 0 and is now 50" in caplog.text
    with pytest.raises(ValueError, match="top_k was 0 and is now 50"):
        resume(tiny_copy, stored, max_tokens=9, top_k=50)


def test_a_parameter_that_the_record_lacks_had_its_default(tiny, greedy):
    del greedy["min_tokens"]
    resume(tiny, greedy)
    with pytest.raises(ValueError, match="min_tokens was 0 and is now 3"):
        resume(tiny, greedy, min_tokens=3)


def test_a_parameter_that_this_version_lacks_must_be_off(tiny, greedy):
    resume(tiny, greedy | {"beam_width": None})
    with pytest.raises(ValueError, match="beam_width was 4, which only another version"):
        resume(tiny, greedy | {"beam_width": 4})
