"""Loading the HTML templates, and rendering the one page that needs no model and no figures."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from sparkkm.report.formatting import format_names, format_number, format_percentage, truncate_text


@cache
def load_template(name: str) -> jinja2.Template:
    """Load the template file `name`, with HTML escaping and the formatting filters."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_template),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_names=format_names,
        format_number=format_number,
        format_percentage=format_percentage,
        truncate_text=truncate_text,
    )
    # The Content-Security-Policy of head.html admits this one script, by its hash.
    script = _read_template("sortable.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(script=script, script_hash=script_hash)
    return environment.get_template(name)


def render_rejection(summary: Mapping[str, Any]) -> str:
    """Return the HTML of the short report of a rejected run that trained no model."""
    return load_template("rejected.html").render(summary=summary)


def _read_template(name: str) -> str:
    return resources.files("sparkkm.report").joinpath(name).read_text("utf-8")
