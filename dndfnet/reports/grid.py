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
        return list(dict.fromkeys(key for setting in self.settings for key in setting["values"]))

    def values(self, key: str) -> list[Any]:
        found = [setting["values"][key] for setting in self._having(key)]
        distinct = {repr(value): value for value in found}  # a value may be a list
        return sorted(distinct.values(), key=rank)

    def _having(self, key: str) -> list[Setting]:
        return [setting for setting in self.settings if key in setting["values"]]

    @property
    def along(self) -> str | None:
        """The key for a figure's axis: the one with most values, and depth among equals."""
        keys = [key for key in self.keys if key != "head"]
        return max(keys, key=lambda key: (len(self.values(key)), key == DEPTH), default=None)

    def rows(self, across: str) -> dict[str, dict[str | None, Setting]]:
        """Each row's settings, by their values of that key. A control, without it, has None."""
        rows: dict[str, dict[str | None, Setting]] = defaultdict(dict)
        heads = {setting["values"].get("head") for setting in self._having(across)}
        for setting in self.settings:
            rest = dict(setting["values"])
            if across not in rest:
                rows[setting["label"]][None] = setting
                continue
            value = as_typed(rest.pop(across))
            if len(heads) == 1:
                rest.pop("head", None)
            rows[label(rest or {"head": setting["head"]}, self.keys)][value] = setting
        return rows

    def table(self, k: int, note: str = "", caption: str = "") -> Table | None:
        """Gives None unless there are two rows or more, and a setting to go across."""
        if not self.along:
            return None
        across = self._key_across()
        rows = self.rows(across)
        if len(rows) < 2:
            return None

        def cell(setting: Setting | None) -> Cell:
            if not setting:
                return None
            return Spread(setting[f"top{k}_error"], setting[f"top{k}_deviation"])

        values = self.values(across)
        lines = []
        for name, row in rows.items():
            if None in row:  # a control, whose one cell spans the columns
                lines.append([name, cell(row[None])])
            else:
                lines.append([name, *(cell(row.get(as_typed(value))) for value in values)])
        columns = ["Model", *(label({across: value}, self.keys) for value in values)]
        title = f"Top-{k} error, per cent"
        return Table(
            "grid", title, columns, lines, note, is_narrow=True, caption=f"{title}. {caption}"
        )

    def _key_across(self) -> str:
        """Chooses the key for a table's columns: one with few values, and depth among equals."""

        def misfit(key: str) -> tuple[int, bool, bool]:
            return max(len(self.values(key)), _COLUMNS_THAT_FIT), key == "head", key != DEPTH

        # The heads can go across only if each of them has the key that would go down.
        varied = [setting for setting in self.settings if setting["values"]]
        heads_can = all(self.along in setting["values"] for setting in varied)
        return min((key for key in self.keys if heads_can or key != "head"), key=misfit)


def rank(value: Any) -> tuple[bool, float, str]:
    """Sorts numbers by size, other values by their text, and null last."""
    return value is None, value if isinstance(value, int | float) else 0, str(value)


def varying_settings(settings: Sequence[dict[str, Any]]) -> list[str]:
    """Gives the keys that tell the settings apart.

    A key that only follows from others is left out: a run's length, or what a preset brings along.
    """
    keys = [
        key
        for key in dict.fromkeys(key for setting in settings for key in setting)
        if len({repr(setting[key]) for setting in settings if key in setting}) > 1
    ]
    consequences = set(keys) - {"experiment", "head"} if "experiment" in keys else {"step"}
    for key in sorted(consequences, key=lambda key: (key != "step", key)):
        rest = [other for other in keys if other != key]
        distinct = {repr([setting.get(other) for other in rest]) for setting in settings}
        if len(distinct) == len(settings):
            keys = rest
    return keys
