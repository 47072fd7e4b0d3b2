"""Rows that differ in some settings, laid out with one setting down and another across."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dndfnet.config.run import as_typed
from dndfnet.reports.naming import label
from dndfnet.reports.table import Cell, Spread, Table

Setting = dict[str, Any]  # as in report.json, with the varied keys' `values`

DEPTH = "forest.depth"
_COLUMNS_THAT_FIT = 3


@dataclass(frozen=True)
class Grid:
    """The settings in the order of their values, and any baseline last."""

    settings: Sequence[Setting]

    @property
    def keys(self) -> list[str]:
        return [*dict.fromkeys(key for each in self.settings for key in each["values"])]

    def values(self, key: str) -> list[Any]:
        found = {repr(v[key]): v[key] for each in self.settings if key in (v := each["values"])}
        return sorted(found.values(), key=rank)

    @property
    def along(self) -> str | None:
        """The key for a figure's axis: the one with most values, and depth among equals."""
        keys = [key for key in self.keys if key != "head"]
        return max(keys, key=lambda key: (len(self.values(key)), key == DEPTH), default=None)

    def rows(self, across: str) -> dict[str, dict[str | None, Setting]]:
        """Each row's settings, by their values of that key. A control, without it, has None."""
        rows: dict[str, dict[str | None, Setting]] = defaultdict(dict)
        heads = {each["values"].get("head") for each in self.settings if across in each["values"]}
        for each in self.settings:
            rest = dict(each["values"])
            if across not in rest:
                rows[each["label"]][None] = each
                continue
            value = as_typed(rest.pop(across))
            if len(heads) == 1:
                rest.pop("head", None)
            rows[label(rest or {"head": each["head"]}, self.keys)][value] = each
        return rows

    def table(self, k: int, note: str = "") -> Table | None:
        def misfit(key: str) -> tuple[int, bool, bool]:
            return max(len(self.values(key)), _COLUMNS_THAT_FIT), key == "head", key != DEPTH

        def cell(each: Setting | None) -> Cell:
            return Spread(each[f"top{k}_error"], each[f"top{k}_deviation"]) if each else None

        # A key that one head lacks leaves no square of head against key to turn.
        shared = all(self.along in each["values"] for each in self.settings if each["values"])
        across = min((key for key in self.keys if shared or key != "head"), key=misfit, default="")
        if not self.along or len(rows := self.rows(across)) < 2:
            return None
        values = self.values(across)
        return Table(
            "grid",
            f"Top-{k} error, per cent",
            ["Model", *(label({across: value}, self.keys) for value in values)],
            [
                [name, *map(cell, map(row.get, [None] if None in row else map(as_typed, values)))]
                for name, row in rows.items()
            ],
            note,
            is_narrow=True,
            has_caption=True,
        )


def rank(value: Any) -> tuple[bool, float, str]:
    return value is None, value if isinstance(value, int | float) else 0, str(value)


def varying_settings(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Without what follows from others: a run's length, or all that a preset brings along."""
    keys = [
        key
        for key in dict.fromkeys(key for each in settings for key in each)
        if len({repr(each[key]) for each in settings if key in each}) > 1
    ]
    consequences = {*keys} - {"experiment", "head"} if "experiment" in keys else {"step"}
    for key in sorted(consequences, key=lambda key: (key != "step", key)):
        rest = [other for other in keys if other != key]
        if len({repr([*map(each.get, rest)]) for each in settings}) == len(settings):
            keys = rest
    return keys
