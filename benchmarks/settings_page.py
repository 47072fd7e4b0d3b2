"""Write docs/settings.md from the declarations in dndfnet/config."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dndfnet.config.base import Settings
from dndfnet.config.evaluation import EvalConfig
from dndfnet.config.model import EnsembleConfig, MlpConfig
from dndfnet.config.run import Config, flatten
from dndfnet.config.study import FairConfig, StudyConfig

PAGE = Path(__file__).parents[1] / "docs/settings.md"
_INTRODUCTION = """\
# Settings

Give a setting as `key=value`. An [experiment](../conf/experiment) overrides the defaults below, a
[cluster preset](../conf/cluster) overrides the experiment, and the command line overrides all.
`--cfg` prints the values that a command would use. The default experiment is `demo`, so even a bare
command differs from these tables in a few settings.

Most commands need only `experiment`, `head` and `run_dir` of [a run](#a-run), [`data.root`](#data),
[the forest's](#forest) `trees`, `depth` and `lr_multiplier`, and [training's](#train) `epochs`,
`batch_size`, `lr` and `weight_decay`.

`make settings` writes this page from the declarations in `dndfnet/config`.
"""
_HEADING = ["| Override | Default | Values | What it does |", "|---|---|---|---|"]
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_KINDS = {"integer": "whole number", "boolean": "true, false", "string": "text"}


def text() -> str:
    sections: dict[str, tuple[Any, str]] = {"A run": (Config, "")}
    groups = {name: field.annotation for name, field in Config.model_fields.items()}
    for name, kind in (groups | {"ensemble": EnsembleConfig, "mlp": MlpConfig}).items():
        if isinstance(kind, type) and issubclass(kind, Settings):
            sections[f"`{name}`"] = kind, f"{name}."
    sections |= {"`sweep=fair`": (FairConfig, "sweep."), "A study": (StudyConfig, "study.")}
    sections["`eval.py`"] = EvalConfig, ""
    tables = {title: [*_rows(kind, prefix)] for title, (kind, prefix) in sections.items()}
    lines = [_INTRODUCTION]
    for title, rows in tables.items():
        lines += [f"## {title}\n", *_HEADING, *rows, ""]
    replaced = ", ".join(f"`{key}`" for key in _keys_of_the_run())
    lines.append(f"If given, these also replace the run's own values: {replaced}.\n")
    return "\n".join(lines)


def _rows(kind: type[Settings], prefix: str) -> Iterator[str]:
    for name, schema in kind.model_json_schema()["properties"].items():
        if "new" in schema and not _is_a_group_of_the_run(schema):
            meaning = kind.model_fields[name].description
            for key, default in (
                flatten({name: schema["new"]}, prefix) or {prefix + name: None}
            ).items():
                yield f"| `{key}` | {_spelt(default)} | {_values(schema)} | {meaning} |"


def _is_a_group_of_the_run(schema: dict[str, Any]) -> bool:
    return schema.get("additionalProperties") is True


def _keys_of_the_run() -> Iterator[str]:
    for name, schema in EvalConfig.model_json_schema()["properties"].items():
        if _is_a_group_of_the_run(schema):
            yield from flatten({name: schema["new"]})


def _spelt(value: Any) -> str:
    if not isinstance(value, str):
        return f"`{json.dumps(value, separators=(',', ':'))}`"
    if followed := re.fullmatch(r"\$\{([\w.]+)\}", value):
        return f"as `{followed[1]}`"
    return re.sub(r"\$\{oc\.env:(\w+),(\w+)\}", r"$\1`, or `\2", f"`{value}`")


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", or ".join(map(_values, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(map(str, schema["enum"]))
    if (kind := schema["type"]) == "array":
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not (least or most):
            return f"list of {_values(schema['items'])}"
        count = f"{least} to {most}" if most else f"at least {least}"
        return f"list of {most if least == most else count}: {_values(schema['items'])}"
    bounds = " and ".join(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)
    if kind == "object":
        return "text"
    if "minimum" in schema and "maximum" in schema:
        bounds = f"{schema['minimum']} to {schema['maximum']}"
    return f"{_KINDS.get(kind, kind)} {bounds}".strip()


if __name__ == "__main__":
    PAGE.write_text(text())
