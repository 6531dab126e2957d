"""Assembles the playground into one page, which works under any URL prefix."""

import re
from importlib.resources import files

_INCLUDE = re.compile(r"/\* include (\S+) \*/")


def playground_page() -> str:
    folder = files("foveate.deploy.gateway")
    page = (folder / "playground.html").read_text("utf-8")
    return _INCLUDE.sub(lambda match: (folder / "static" / match[1]).read_text("utf-8"), page)
