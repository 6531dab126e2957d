"""Assembles the playground into one page, which works under any URL prefix."""

import base64
import hashlib
import re
from importlib.resources import files

_INCLUDE = re.compile(r"/\* include (\S+) \*/")
_SCRIPT = re.compile(r'<script type="module">(.*)</script>', re.DOTALL)


def playground_page() -> str:
    folder = files("foveate.deploy.gateway")
    page = (folder / "playground.html").read_text("utf-8")
    return _INCLUDE.sub(lambda match: (folder / "static" / match[1]).read_text("utf-8"), page)


def content_security_policy(page: str) -> str:
    """Only the page's own script runs. It may parse no text as HTML, and call only its server."""
    (script,) = _SCRIPT.findall(page)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; require-trusted-types-for 'script'; "
        "style-src 'unsafe-inline'; img-src data:; media-src blob:; connect-src 'self'; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    )
