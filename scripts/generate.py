"""Writes what follows from the source: the tables in docs/options.md, the typed keywords, what
`hyperacc.ops` exports, and docs/api.md. Run it with `make generate`.
"""

from __future__ import annotations

import ast
import runpy
from pathlib import Path

from hyperacc.options.kinds import Setting
from hyperacc.options.sections import SECTIONS
from hyperacc.options.table import FEATURES, MASTERS, OPTIONS, SETTINGS

ROOT = Path(__file__).parents[1]
MARKER = "<!-- `make generate` writes the rest of this page from hyperacc/options/table.py. -->"
KEYWORDS = "# `make generate` writes the rest of this file from table.py.\n"
BEGIN, END = "# `make generate` writes this from each feature's `__all__`.\n", "# End of what it writes.\n"


def _table(title: str, intro: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return f"## {title}\n\n{intro}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _default(setting: Setting) -> str:
    if setting.default is None:
        return "unset"
    return f"`{str(setting.default).lower() if isinstance(setting.default, bool) else setting.default}`"


def options_page(page: str) -> str:
    """The page with everything after the marker written anew."""
    mark = {True: "yes", False: "no"}
    tables = [
        _table(
            "Features",
            "Each takes on, off or auto. *Hook* marks the features that `all_hooks` covers. "
            "[Features](features.md) links to the\ndetails.",
            ("Feature", "Variable", "Default set", "Hook", "What it does"),
            [
                (f"`{f.name}`", f"`{f.variable}`", mark[f.in_default_set], mark[f.hook], f.doc)
                for f in FEATURES
            ],
        ),
        _table(
            "Master switches",
            "A true value or auto puts the switch's features on auto, and a false value turns them off.",
            ("Switch", "Variable", "Its features"),
            [(f"`{m.name}`", f"`{m.variable}`", m.doc) for m in MASTERS],
        ),
        _table(
            "Settings",
            "A name with a dot is a key within a section. [Troubleshooting](troubleshooting.md) shows the "
            "sections in use.",
            ("Setting", "Variable", "Default", "Allowed", "Meaning"),
            [(f"`{s.name}`", f"`{s.variable}`", _default(s), s.kind.allowed, s.doc) for s in SETTINGS],
        ),
    ]
    return page.split(MARKER)[0] + MARKER + "\n\n" + "\n".join(tables)


def keywords_module(source: str) -> str:
    """The source with everything after the marker written anew."""

    def typed_dict(name: str, section: str) -> str:
        lines = [f"\n\nclass {name}(TypedDict, total=False):"]
        for option in OPTIONS.values():
            home, _, key = option.name.rpartition(".")
            if home == section:
                lines.append(f"    {key}: {option.kind.annotation} | None")
        return "\n".join(lines) + "\n"

    sections = "".join(typed_dict(section.title(), section) for section in SECTIONS)
    nested = "".join(f"    {section}: {section.title()} | None\n" for section in SECTIONS)
    return source.split(KEYWORDS)[0] + KEYWORDS + sections + typed_dict("Keywords", "") + nested


def _exports(module: str) -> list[str]:
    """A feature's `__all__`. Importing it would run the very file that is being written."""
    source = ROOT.joinpath(*module.split("."), "__init__.py").read_text()
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    return next(
        (ast.literal_eval(a.value) for a in assignments if ast.unparse(a.targets[0]) == "__all__"), []
    )


def ops_package(source: str) -> str:
    """The source with everything between the two markers written anew."""
    exports = {f.module: _exports(f.module) for f in FEATURES if f.package.startswith("ops.")}
    exports["hyperacc.hardware.backends"] = ["backend_for"]
    imports = [f"from {m} import {', '.join(names)}\n" for m, names in sorted(exports.items()) if names]
    listed = [f'    "{name}",\n' for name in sorted(name for names in exports.values() for name in names)]
    before, after = source.split(BEGIN)[0], source.split(END)[1]
    return "".join([before, BEGIN, *imports, "\n__all__ = [\n", *listed, "]\n", END, after])


GENERATED = {
    ROOT / "docs/options.md": options_page,
    ROOT / "hyperacc/ops/__init__.py": ops_package,
    ROOT / "hyperacc/options/keywords.py": keywords_module,
    # Last, because it imports the two modules above. By path, because the tests load this file by path too.
    ROOT / "docs/api.md": runpy.run_path(str(ROOT / "scripts/api_reference.py"))["api_page"],
}

if __name__ == "__main__":
    for file, render in GENERATED.items():
        file.write_text(render(file.read_text()))
