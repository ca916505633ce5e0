"""docs/api.md agrees with the objects that Python imports. test_layout.py checks that it is current."""

import ast
import inspect
import pkgutil
import re
import runpy

import pytest

import hyperacc
from hyperacc import cli
from tests.helpers import ROOT

PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"(?ms)^#{3,4} `([^`]+)`\n(.*?)(?=^##|\Z)", PAGE))
NAMES = [f"{module.__name__}.{name}" for module in (hyperacc, hyperacc.ops) for name in module.__all__]
METHODS = [
    "hyperacc.HyperAccPlugin.attach",
    "hyperacc.HyperAccPlugin.install",
    "hyperacc.ops.Camera.pinhole",
    "hyperacc.ops.SyncBatchNorm.convert_sync_batchnorm",
]


@pytest.mark.parametrize("name", NAMES + METHODS)
def test_each_public_name_has_its_parameters_listed_and_explained(name):
    thing = pkgutil.resolve_name(name)
    entry = ENTRIES[name if name in NAMES else thing.__qualname__]
    _, signature, docstring = entry.split("```", 2)
    assert docstring.strip() == inspect.cleandoc(thing.__doc__).strip()
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return
    function = vars(thing).get("__init__", thing) if inspect.isclass(thing) else thing
    parameters = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
    [listed] = ast.parse(signature.removeprefix("python").replace("class ", "def ").rstrip() + ": ...").body
    assert {node.arg for node in ast.walk(listed) if isinstance(node, ast.arg)} == set(parameters)
    explained = re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", docstring)))
    assert set(parameters) <= set(explained)


def test_each_command_has_the_flags_that_its_help_shows(capsys):
    def help_of(*words):
        with pytest.raises(SystemExit):
            cli.main([*words, "--help"])
        return capsys.readouterr().out

    commands = re.findall(r"(?m)^    (\w+)", help_of())
    assert {"run", "verify"} < set(commands)
    for command in commands:
        usage = help_of(command).split("\n\n")[0]
        for flag in set(re.findall(r"\[(--?[\w-]+)", usage)) - {"-h"}:
            assert re.search(rf"(?m)^\| `{flag}\b", ENTRIES[f"hyperacc {command}"]), (command, flag)


def test_a_public_name_without_a_docstring_is_refused(monkeypatch):
    monkeypatch.setattr(hyperacc, "undo", undocumented)
    with pytest.raises(ValueError, match=r"hyperacc\.undo is public, so it needs a docstring"):
        runpy.run_path(ROOT / "scripts/api_reference.py")["api_page"](PAGE)


def undocumented():
    pass
