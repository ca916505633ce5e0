"""The README's snippets run, and the manual's links lead somewhere."""

import json
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

import hyperacc
from tests import lightning_job
from tests.helpers import ROOT, Mixed, images, interrupt_after, run, slow, start

README = (ROOT / "README.md").read_text()
PLAIN = """
    import torch
    optimizer = torch.optim.AdamW((model := torch.nn.Linear(4, 4)).parameters())
    for _ in range(100):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""
LIGHTNING = "from tests import lightning_job as job; job.fit(job.Module())"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.S)


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split("# ")[-1].split("\n")[0])
def test_python_snippets(code):
    model = Mixed()
    names = {"Accelerator": Accelerator, "module": lightning_job.Module(), "loader": lightning_job.loader()}
    names |= {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    exec(code, names := names | {"Trainer": lambda callbacks: lightning_job.trainer(*callbacks)})
    names["model"](images()[0]).sum().backward()
    names["optimizer"].step()
    assert hyperacc.report().features["optimizer"].calls


@pytest.mark.parametrize(
    "block",
    [slow(block) if "verify" in block else block for block in blocks("sh") if "train.py" in block],
    ids=["verify", "run"],
)
def test_shell_snippets(block):
    """The other blocks install and test, which is what CI itself does."""
    for line in block.splitlines():
        Path("train.py").write_text(LIGHTNING if "LIGHTNING" in line else textwrap.dedent(PLAIN))
        report = Path("report.json")
        report.unlink(missing_ok=True)
        if "tune" in line:
            with start(*shlex.split(line, comments=True)) as tuner:
                assert "Wrote hyperacc.yaml" in interrupt_after(tuner, "default set: ")
            continue
        if "verify" in line:
            assert run("bash", "-c", line).stdout.startswith("The same: 96 steps")
            continue
        done = run("bash", "-c", line, env={"HA_REPORT": str(report), "HA_USE_OPTIMIZER": "1"})
        assert (
            "versions" in done.stdout or json.loads(report.read_text())["features"]["optimizer"]["calls"]
        ), line


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        titles = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text())
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles], (
            anchor
        )
