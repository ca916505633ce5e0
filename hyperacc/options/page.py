"""Renders the tables of docs/options.md: `python -m hyperacc.options.page docs/options.md`."""

from __future__ import annotations

import sys
from pathlib import Path

from hyperacc.options.kinds import Setting
from hyperacc.options.table import FEATURES, MASTERS, SETTINGS

MARKER = "<!-- `make generate` writes the rest of this page from hyperacc/options/table.py. -->"


def _table(title: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _default(setting: Setting) -> str:
    if setting.default is None:
        return "unset"
    return f"`{str(setting.default).lower() if isinstance(setting.default, bool) else setting.default}`"


def render(page: str) -> str:
    """The page with everything after the marker written anew."""
    mark = {True: "yes", False: "no"}
    tables = [
        _table(
            "Features",
            ("Feature", "Variable", "Default set", "Hook", "What it does"),
            [
                (f"`{f.name}`", f"`{f.variable}`", mark[f.in_default_set], mark[f.hook], f.doc)
                for f in FEATURES
            ],
        ),
        _table(
            "Master switches",
            ("Switch", "Variable", "Puts on auto, or turns off"),
            [(f"`{m.name}`", f"`{m.variable}`", m.doc) for m in MASTERS],
        ),
        _table(
            "Settings",
            ("Setting", "Variable", "Default", "Allowed", "Meaning"),
            [(f"`{s.name}`", f"`{s.variable}`", _default(s), s.kind.allowed, s.doc) for s in SETTINGS],
        ),
    ]
    return page.split(MARKER)[0] + MARKER + "\n\n" + "\n".join(tables)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.write_text(render(target.read_text()))
