"""Everything in a release's `surface.json` and `server.yaml` still works."""

import pytest

from tests.compatibility import surface
from tests.compatibility.releases import HERE, RELEASES, read_json


def assert_compatible(section, current):
    problems = []
    for release in RELEASES:
        recorded = read_json(HERE / release / "surface.json")[section]
        problems += surface.incompatibilities(recorded, current, f"Since {release}, ")
    assert RELEASES
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("section", ["python_api", "engine_options", "config_keys", "commands"])
def test_names_and_defaults(section):
    assert_compatible(section, getattr(surface, section)())


def test_output_fields(checkpoint):
    assert_compatible("outputs", surface.outputs(checkpoint))


@pytest.mark.parametrize("release", RELEASES)
def test_a_config_file_loads_with_the_same_values(release):
    recorded = read_json(HERE / release / "server_values.json")
    current = surface.load_config(HERE / release / "server.yaml")
    problems = surface.incompatibilities(recorded, current)
    assert not problems, "\n".join(problems)


def test_the_server(cpu_node, checkpoint):
    with cpu_node.job():
        assert_compatible("server", surface.server(checkpoint))


@pytest.mark.parametrize(
    ("recorded", "current", "compatible"),
    [
        ({"a": {}}, {"a": {"default": 1}, "b": {}}, True),
        ({"a": {}}, {"b": {}}, False),
        ({"default": 1}, {"default": 2}, False),
        ({"default": {}}, {"default": {"image": 1}}, False),
        ({"accepts": ["2"]}, {"accepts": ["2", "0.5"]}, True),
        ({"accepts": ["2", "0.5"]}, {"accepts": ["2"]}, False),
        ({"requires": ["a"]}, {"requires": []}, True),
        ({"requires": ["a"]}, {"requires": ["a", "b"]}, False),
    ],
)
def test_the_comparison(recorded, current, compatible):
    assert (not surface.incompatibilities(recorded, current)) == compatible
