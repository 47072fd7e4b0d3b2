"""Reading a study's file, with the file that it is based on, and overrides aimed at its stages."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dndfnet.config.overrides import CONF, choices, parse, without_flags
from dndfnet.config.run import PATH_KEYS
from dndfnet.config.study import Row, Stage, StudyFile
from dndfnet.config.validation import checked
from dndfnet.errors import UserError
from dndfnet.formats import ANY_BASE

_MOST_BYTES = 100_000
_QUOTE_IT = 'Inside braces, quote a value that has commas, as in {settings: "head=forest,mlp"}.'
_AIMED_FIELDS = "seeds", "gpus", "tasks", "sbatch"


def find_study_file(name: str, config_dir: str | None) -> Path:
    return _find(name, Path(), config_dir)


def read_study_file(path: Path, config_dir: str | None, bases: dict[str, Any]) -> StudyFile:
    """`bases` has a begun study's copies of our own files, by name. It gains any that are new."""
    content = _with_base(path, config_dir, [], bases)
    try:
        if isinstance(stages := content.get("stages"), dict):
            content = content | {
                "stages": {name: _with_likeness(stages, [name]) for name in stages}
            }
        return checked(StudyFile, content)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error


def by_key(arguments: Sequence[str]) -> dict[str, str]:
    """Each value as it was typed, but a path in full, since jobs may start elsewhere."""
    given, paths = {}, {*PATH_KEYS, "study", "data.classes"}
    for argument in without_flags(arguments):
        typed, equals, value = str(argument).lstrip("+").partition("=")
        key = aim_of(typed)[1]
        if key in paths or not equals:
            (override,) = parse([f"{key}{equals}{value}"], paths)
            if isinstance(path := override.value(), str):
                value = path if key == "study" else str(Path(path).expanduser().absolute())
        given["study.card" if typed == "card" else typed] = value
    return given


def aim_of(key: str) -> tuple[str | None, str]:
    """The stage that stages.NAME.KEY is aimed at, and the key."""
    group, *rest = key.split(".", 2)
    return (rest[0], rest[1]) if group == "stages" and rest[1:] else (None, key)


def with_aimed_fields(file: dict[str, Any], overrides: Mapping[str, str]) -> dict[str, Any]:
    """With overrides such as stages.forest.gpus=8, which set a field of the stage itself."""
    stages = {name: dict(stage) for name, stage in file["stages"].items()}
    declared = checked(StudyFile, file).stages
    for typed, value in overrides.items():
        name, key = aim_of(typed)
        if typed.partition(".")[0] == "stages" and name not in stages:
            raise UserError(
                f"{typed} names no stage and setting. Give stages.NAME.KEY=VALUE, where NAME is "
                f"one of {', '.join(stages)}."
            )
        if not (name and key in Stage.model_fields):
            continue
        if key not in _AIMED_FIELDS:
            raise UserError(f"Only the study's file can change a stage's {key}.")
        is_text = key == "sbatch" and not value.startswith(("'", '"'))
        field = value if is_text else parse([f"{key}={value}"], ())[0].value()
        stages[name][key] = field
        if key in ("gpus", "sbatch"):  # which reach the stage's further seeds too
            for other in stages:
                has_its_own = f"stages.{other}.{key}" in overrides
                if declared[other].is_more_seeds_of(declared[name]) and not has_its_own:
                    stages[other][key] = field
    return file | {"stages": stages}


def _find(name: str, beside: Path, config_dir: str | None) -> Path:
    own = [Path(config_dir, "study", f"{name}.yaml")] if config_dir else []
    for path in (*own, CONF / "study" / f"{name}.yaml", beside / Path(name).expanduser()):
        if path.is_file():
            return path.resolve()
    names = ", ".join(choices("study", config_dir))
    raise UserError(f"There is no study {name}. Give a YAML file, or one of {names}.")


def _with_base(
    path: Path, config_dir: str | None, above: Sequence[Path], bases: dict[str, Any] | None
) -> dict[str, Any]:
    if path in above:
        raise UserError(f"{path} is its own base. Name another file as base.")
    if bases is not None and path.parent == CONF / "study":
        # As a run keeps its settings when a preset changes, a study keeps its copy of our file.
        if path.stem not in bases:
            bases[path.stem] = bases.pop(ANY_BASE, None) or _with_base(
                path, config_dir, above, None
            )
        return bases[path.stem]
    content = _content_of(path)
    if (base := content.pop("base", None)) is None:
        return content
    found = _find(str(base), path.parent, config_dir)
    return _merged(_with_base(found, config_dir, [*above, path], bases), content)


def _content_of(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(
            f"{path} is too large for a study, which has at most {_MOST_BYTES:,} bytes."
        )
    try:
        with path.open("rb") as file:  # unlike plain YAML, OmegaConf refuses a key given twice
            content: Any = OmegaConf.to_container(OmegaConf.load(file))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"Cannot read {path}: {cause}. {_QUOTE_IT}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} is no study. {CONF / 'study/table2.yaml'} shows the form.")
    _require_no_split_value(path, content)
    return content


def _require_no_split_value(path: Path, content: dict[str, Any]) -> None:
    """YAML reads {settings: a=1,2} as a=1 and an empty key 2, which would pass for a removal."""
    entries: dict[str, tuple[Any, Collection[str]]] = {
        "the top level": (content, {*StudyFile.model_fields, "base"})
    }
    for group, fields in {
        "stages": {*Stage.model_fields, "like"},
        "rows": Row.model_fields,
    }.items():
        if isinstance(content.get(group), dict):
            entries |= {
                f"{group}.{name}": (entry, fields) for name, entry in content[group].items()
            }
    for place, (entry, fields) in entries.items():
        if isinstance(entry, dict):
            for key, value in entry.items():
                if value is None and key not in fields:
                    raise UserError(f"In {path}, {place} has a stray {key!r}. {_QUOTE_IT}")


def _with_likeness(stages: dict[str, Any], chain: list[str]) -> Any:
    stage = stages[chain[-1]]
    if not isinstance(stage, dict) or "like" not in stage:
        return stage
    if (other := str(stage["like"])) in chain:
        raise UserError(f"these stages are like each other in a cycle: {' → '.join(chain)}.")
    if other not in stages:
        raise UserError(f"stages.{chain[-1]}.like names {other}, which is no stage.")
    return _merged(_with_likeness(stages, [*chain, other]), stage | {"like": None})


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    merged = dict(base)
    for key, value in changes.items():
        if value is None:
            merged.pop(key, None)
        elif key in ("settings", "scoring") and isinstance(value, str):
            merged[key] = f"{base.get(key, '')} {value}".strip()
        else:
            merged[key] = _merged(base.get(key), value)
    return merged
