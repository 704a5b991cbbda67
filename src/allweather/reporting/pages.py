"""Filling the templates of the reports, each of which is one self-contained file."""

import base64
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    """Returns a page in which every value is escaped, so that users' text stays text."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("allweather.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(**values)


def data_uri(kind: str, content: bytes) -> str:
    """Embeds a picture or a clip of the given media type."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
