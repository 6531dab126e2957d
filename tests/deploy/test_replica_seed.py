"""A server's replicas draw their own seeds, unless the model's entry sets one."""

import pytest

from foveate import build_app


@pytest.mark.parametrize(
    ("entry", "is_seeded"), [({}, False), ({"seed": None}, False), ({"seed": 0}, True)]
)
def test_a_null_seed_is_no_seed(entry, is_seeded):
    gateway = build_app({"models": [{"model": "org/name", **entry}]})
    (replica,) = gateway._bound_deployment.init_args[-1].values()
    assert replica._bound_deployment.init_args[2] is is_seeded
