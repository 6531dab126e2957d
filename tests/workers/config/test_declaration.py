"""One declaration gives an option's check, flag, config key and HTTP field."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import pydantic
import pytest
import typer
from typer.testing import CliRunner

from foveate import SamplingParams
from foveate.cli import flags
from foveate.deploy import config
from foveate.deploy.protocol import requests
from foveate.deploy.settings import HttpSettings, ReplicaSettings, ServerSettings
from foveate.workers.config.declaration import check_options, declared_options, option
from foveate.workers.config.options import EngineOptions

DOCS = Path(__file__).parents[3] / "docs"


@dataclass(kw_only=True)
class Example:
    beam_width: int = option(1, "Beams.", min=1, max=8, aliases=("-b",), http_limits={"le": 4})
    decay: float | None = option(None, "Decay.", min=0, min_open=True)
    mode: Literal["fast", "exact"] = option("fast", "Mode.")
    early_stop: bool = option(False, "Stop early.")
    phrases: Sequence[str] = option((), "Phrases.")
    extra: Mapping[str, Any] | None = option(None, "Extra.")
    password: str | None = option(None, "Password.", secret=True, commands=(), http=False)

    def __post_init__(self):
        check_options(self)


VALUES = {
    "beam_width": 3,
    "decay": 0.5,
    "mode": "exact",
    "early_stop": True,
    "phrases": ["a", "b"],
    "extra": {"a": 1},
}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("beam_width", 9, "a whole number from 1 to 8"),
        ("beam_width", True, "a whole number from 1 to 8"),
        ("beam_width", None, "a whole number from 1 to 8"),
        ("decay", 0, "a number above 0"),
        ("decay", float("inf"), "a number above 0"),
        pytest.param("decay", 10**400, "a number above 0", id="no float holds it"),
        ("mode", "slow", "fast or exact"),
        ("early_stop", 0, "True or False"),
        ("phrases", "a", "a list"),
        ("extra", [], "a dict"),
        ("password", 1, "a string"),
    ],
)
def test_the_check_follows_the_type_and_range(name, value, expected):
    with pytest.raises(ValueError) as caught:
        Example(**VALUES | {name: value})
    assert str(caught.value) == f"{name} must be {expected}, not {value!r}."


def test_flags(monkeypatch):
    monkeypatch.setitem(flags._GROUPS, "example", declared_options(Example))
    app = typer.Typer()

    @app.command()
    @flags.with_option_flags
    def ask(*, example: flags.Values):
        print(json.dumps(example))

    line = '-b 3 --decay 0.5 --mode exact --early-stop --phrases a --phrases b --extra {"a":1}'
    assert json.loads(CliRunner().invoke(app, line.split()).stdout) == VALUES
    assert json.loads(CliRunner().invoke(app, []).stdout) == {}
    assert "Stop early." in CliRunner().invoke(app, ["--help"]).stdout
    assert CliRunner().invoke(app, ["--password", "a"]).exit_code == 2


def test_config_keys():
    section = config._section(Example)
    parsed = section(**VALUES, password="hidden")
    assert parsed.model_dump(exclude={"password"}) == VALUES
    assert "hidden" not in repr(parsed) + repr(Example(password="hidden"))
    assert (section().beam_width, section().phrases) == (1, [])
    assert section(phrases="a").phrases == ["a"]
    for mistake in ({"beam_width": 9}, {"decay": 0}, {"mode": "slow"}, {"phrases": [""]}):
        with pytest.raises(pydantic.ValidationError):
            section(**mistake)


def test_http_fields(monkeypatch):
    monkeypatch.setattr(requests, "SamplingParams", Example)

    class Body(requests._sampling_fields()):
        def prompts(self, sources):
            return []

    assert Body(**VALUES).model_dump(exclude_unset=True) == VALUES
    with pytest.raises(pydantic.ValidationError, match="less than or equal to 4"):
        Body(beam_width=5)
    with pytest.raises(pydantic.ValidationError, match="Unknown field 'password'"):
        Body(password="a")


@pytest.mark.parametrize(
    "cls", [EngineOptions, SamplingParams, HttpSettings, ServerSettings, ReplicaSettings]
)
def test_every_field_is_declared_with_help_and_is_in_the_manual(cls):
    names = [field.name for field in fields(cls)]
    assert [declared.name for declared in declared_options(cls) if declared.help] == names
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    spelled = flags.flag_name if cls is HttpSettings else str
    assert not [name for name in names if f"`{spelled(name)}`" not in manual]
