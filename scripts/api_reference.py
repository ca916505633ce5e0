"""Renders docs/api.md from the public names' signatures and docstrings. `generate.py` calls it.

Signatures are read from the source and not with `inspect.signature`, whose text differs between versions of
Python and torch.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import inspect
import pkgutil
from pathlib import Path
from typing import Any

MARKER = "<!-- `make generate` writes the rest of this page from the docstrings. -->"
WIDTH = 110

#: A method that overrides one of these classes is called by the framework, and not by the user.
FRAMEWORK_CLASSES = {
    "HyperAccCallback": "lightning.pytorch:Callback",
    "HyperAccStrategy": "lightning.pytorch.strategies:DDPStrategy",
    "SyncBatchNorm": "torch.nn:Module",
}

Definition = ast.FunctionDef | ast.ClassDef


def api_page(page: str) -> str:
    """The page with everything after the marker written anew."""
    parts = [*_module("hyperacc"), *_module("hyperacc.ops"), *_commands()]
    return page.split(MARKER)[0] + "\n\n".join([MARKER, *parts]) + "\n"


def _module(name: str) -> list[str]:
    module = importlib.import_module(name)
    exports = sorted(module.__all__, key=str.lower)
    index = [f"- [`{export}`](#{(name + export).replace('.', '').lower()})" for export in exports]
    parts = [f"## `{name}`", "\n".join(index)]
    for export in exports:
        node = _definition(getattr(module, export))
        parts += _entry("###", f"{name}.{export}", node)
        for method in _public_methods(node):
            parts += _entry("####", f"{export}.{method.name}", method)
    return parts


def _definition(thing: Any) -> Definition:
    source = ast.parse(Path(inspect.getfile(inspect.unwrap(thing))).read_text(encoding="utf-8"))
    return next(node for node in source.body if isinstance(node, Definition) and node.name == thing.__name__)


def _methods(node: Definition) -> list[ast.FunctionDef]:
    members = node.body if isinstance(node, ast.ClassDef) else []
    return [member for member in members if isinstance(member, ast.FunctionDef)]


def _public_methods(node: Definition) -> list[ast.FunctionDef]:
    base = pkgutil.resolve_name(FRAMEWORK_CLASSES.get(node.name, "builtins:object"))
    return [m for m in _methods(node) if not m.name.startswith("_") and not hasattr(base, m.name)]


def _entry(level: str, name: str, node: Definition) -> list[str]:
    if not (docstring := ast.get_docstring(node)):
        raise ValueError(f"{name} is public, so it needs a docstring")
    return [f"{level} `{name}`", f"```python\n{_signature(node)}\n```", docstring]


def _signature(node: Definition) -> str:
    if isinstance(node, ast.FunctionDef):
        decorators = "".join(f"@{ast.unparse(decorator)}\n" for decorator in node.decorator_list)
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        return decorators + _call(f"def {node.name}", _parameters(node.args), returns)
    constructors = [method for method in _methods(node) if method.name == "__init__"]
    fields = [ast.unparse(member) for member in node.body if isinstance(member, ast.AnnAssign)]
    bases = [ast.unparse(base) for base in node.bases]  # all that an exception has to show
    return _call(f"class {node.name}", _parameters(constructors[0].args) if constructors else fields or bases)


def _parameters(args: ast.arguments) -> list[str]:
    def show(arg: ast.arg, default: ast.expr | None = None) -> str:
        return ast.unparse(arg) + (f" = {ast.unparse(default)}" if default else "")

    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    shown = list(map(show, positional, defaults))
    if args.posonlyargs:
        shown.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        shown.append(f"*{show(args.vararg)}" if args.vararg else "*")
    shown += map(show, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        shown.append(f"**{show(args.kwarg)}")
    return [parameter for parameter in shown if parameter not in ("self", "cls")]


def _call(head: str, parameters: list[str], tail: str = "") -> str:
    line = f"{head}({', '.join(parameters)}){tail}"
    if len(line) > WIDTH:
        line = "\n".join([f"{head}(", *(f"    {parameter}," for parameter in parameters), f"){tail}"])
    return line.replace("'", '"')


def _commands() -> list[str]:
    cli = importlib.import_module("hyperacc.cli")
    parts = [
        "## The command line",
        "`python -m hyperacc.cli` is the same as `hyperacc`. `hyperacc --version` prints the version, and"
        "\neach command takes `--help`.",
    ]
    for name in sorted(found.name for found in pkgutil.iter_modules(cli.__path__) if found.name[0] != "_"):
        module = importlib.import_module(f"hyperacc.cli.{name}")
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        positional = [_spelling(action) for action in parser._actions if not action.option_strings]
        usage = " ".join(["hyperacc", name, "[OPTIONS]", *positional])
        rows = [_row(name, action) for action in parser._actions if action.nargs != argparse.REMAINDER]
        table = "\n".join(["| Argument | Meaning |", "| --- | --- |", *rows])
        parts += [f"### `hyperacc {name}`", f"```text\n{usage}\n```", inspect.getdoc(module) or "", table]
    return parts


def _spelling(action: argparse.Action) -> str:
    """As in `--help`, whose own layout differs between versions of Python."""
    word = str(action.metavar or action.dest.upper())
    forms: dict[object, str] = {0: "", "?": f"[{word}]", "*": f"[{word} ...]", "+": f"{word} ..."}
    return f"{', '.join(action.option_strings)} {forms.get(action.nargs, word)}".strip()


def _row(command: str, action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"`hyperacc {command} {_spelling(action)}` needs a help text")
    text = action.help % vars(action)
    if action.choices:
        text += f". Choices: {_words(action.choices)}"
    if action.default and "default" not in action.help:
        text += f". Default: {_words(action.default)}"
    return f"| `{_spelling(action)}` | {text} |"


def _words(value: object) -> str:
    values = value if isinstance(value, list | tuple | dict) else [value]
    return ", ".join(f"`{word}`" for word in values)
