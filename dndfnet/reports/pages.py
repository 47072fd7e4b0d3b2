"""HTML pages, from the templates beside this file. Every value is escaped."""

import base64
from functools import cache
from typing import Any

import jinja2

from dndfnet.reports.table import Estimate, display


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dndfnet.reports", "."), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"display": display, "base64": lambda b: base64.b64encode(b).decode()}
    templates.tests |= {"estimate": lambda cell: isinstance(cell, Estimate)}
    return templates
