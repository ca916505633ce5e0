"""The config file, the page, and what is refused before any trial."""

import copy
import os
import stat
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import hyperacc
from hyperacc.cli import main
from hyperacc.options import FEATURES, resolve
from hyperacc.options.resolve import for_framework
from hyperacc.startup import launch
from hyperacc.tools.tune import config, page, summary
from hyperacc.tools.tune.findings import Findings
from tests.helpers import ROOT
from tests.tuning.simulation import World

OUT = Path("hyperacc.yaml")
ACCELERATE = """\
# From accelerate config
distributed_type: 'NO'   # one process
hyperacc:
    # mine
    GC: off   # it broke once
    compile: on
    malloc: off  # why not
    log_level: WARNING

    comm:
        preset: rl
mixed_precision: bf16"""


@pytest.fixture(scope="module")
def findings():
    return World({"malloc": 1.4, "rope": 0.7, "dropout": 1.2}, loading=0.1).tune()


def enabled(path=OUT):
    options = resolve(config=path)
    return {feature.name for feature in FEATURES if options.enabled(feature.name)} - {
        "lightning",
        "accelerate",
    }


def test_a_new_file_holds_exactly_the_plan_for_every_way_in(findings, monkeypatch):
    config.write(str(OUT), findings)
    assert yaml.safe_load(OUT.read_text())["hyperacc"]["version"] == 1
    assert enabled() == {"malloc", "dataloader"}
    assert resolve(config=OUT)["dataloader_workers"] == findings.plan["dataloader_workers"]
    assert "rope: slower" in OUT.read_text() and "add `dropout: on`" in OUT.read_text()
    assert hyperacc.HyperAccPlugin(config=OUT).options.enabled("malloc")
    monkeypatch.setenv("HA_CONFIG", str(OUT))
    assert for_framework("lightning").enabled("malloc")
    assert os.listdir() == [OUT.name]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_existing_file_keeps_its_other_keys_comments_and_form(findings, encoding, end, monkeypatch):
    OUT.write_bytes(ACCELERATE.replace("\n", end).encode(encoding))
    OUT.chmod(0o640)
    config.write(str(OUT), findings)
    once = OUT.read_bytes()
    text = once.decode(encoding)
    assert once == text.encode(encoding) and text.count("\n") == text.count(end)
    kept = [
        line for line in ACCELERATE.splitlines() if not any(w in line for w in ("GC", "compile", "malloc"))
    ]
    assert [line for line in text.splitlines() if line in kept] == kept
    assert "gc: off  # it broke once" in text and "malloc: auto  # why not" in text
    assert enabled() == {"malloc", "dataloader"}
    assert stat.S_IMODE(OUT.stat().st_mode) == 0o640
    monkeypatch.setattr(sys, "argv", ["accelerate", "launch", "--config", str(OUT), "train.py"])
    launch.rewrite("accelerate")
    assert yaml.safe_load(Path(sys.argv[3]).read_text()) == {
        "distributed_type": "NO",
        "mixed_precision": "bf16",
    }
    config.write(str(OUT), findings)
    assert OUT.read_bytes() == once


def test_a_later_run_replaces_what_an_earlier_one_wrote(findings):
    config.write(str(OUT), findings)
    config.write(str(OUT), Findings(["other"]))
    assert not resolve(config=OUT).any_enabled
    assert not resolve(config=OUT).was_set("dataloader_workers")
    assert "rope" not in OUT.read_text()


@pytest.mark.parametrize(
    ("text", "own", "others"),
    [
        (b"", {}, {}),
        (b"# caf\xe9\n", {}, {}),
        (b"---\nnum_processes: 2\n", {}, {"num_processes": 2}),
        (b"# top\ngc_gen0: 7\ndropout: on # mine\nmalloc: off", {"gc_gen0": 7, "dropout": "on"}, {}),
        (b"hyperacc:\na: 1\n", {}, {"a": 1}),
        (b"HyperAcc: null # none\n", {}, {}),
        (b"hyperacc: {}\n", {}, {}),
        (b"hyperacc: {gc_gen0: 7, malloc: off}  # short\na: 1\n", {"gc_gen0": 7}, {"a": 1}),
        (b"hyperacc:\n  all_hooks: on\n  report: 'a #b'\n", {"report": "a #b", "rope": "off"}, {}),
    ],
)
def test_other_layouts(findings, text, own, others):
    OUT.write_bytes(text)
    config.check(str(OUT))
    assert OUT.read_bytes() == text
    config.write(str(OUT), findings)
    options = resolve(config=OUT)
    assert {name: options[name] for name in own} == own
    assert options.enabled("malloc")
    loaded = yaml.safe_load(OUT.read_bytes().decode(errors="replace"))
    assert {key: value for key, value in loaded.items() if key.lower() != "hyperacc"} == others
    for comment in (b"# caf\xe9", b"# top", b"# mine", b"# none", b"# short"):
        assert (comment in OUT.read_bytes()) == (comment in text)


@pytest.mark.parametrize(("own", "expected"), [("on", ["on", "on"]), ("auto", ["auto", "off"])])
def test_a_plan_keeps_what_the_perception_switch_supplies(findings, own, expected):
    OUT.write_text(f"hyperacc:\n  perception: {own}\n")
    findings = copy.deepcopy(findings)
    findings.plan["voxel"] = "auto"
    config.write(str(OUT), findings)
    assert [resolve(config=OUT)[name] for name in ("voxel", "sparse_conv")] == expected


def test_a_plan_of_the_first_release_is_replaced():
    OUT.write_bytes((ROOT / "tests/data/release_1/plan.yaml").read_bytes() + b"  strict: on\n")
    config.write(str(OUT), Findings(["other"]))
    assert OUT.read_text().splitlines() == [
        "hyperacc:",
        "  # tune: other",
        f"  # tune: {summary.headline(Findings(['other']))}",
        "  version: 1",
        "  all: off  # tune: whatever is not named here is off",
        "  dataloader: off  # tune: as measured",
        "  malloc: off  # tune: as measured",
        "  strict: on",
    ]


STYLED = b"""\
%YAML 1.1
# above
---
base:    &base {rope: on, strict: Yes}
ids:
      -   010
hyperacc: # caf\xe9
   <<: *base
   gc_gen0: &seven 07   # octal to others

   # between
   gc_monitor: True
   compile_backend: "eager"
   profiling:
      profile_ranks:
         - 0

# below
copy: [*seven,   'NO', off]
...
"""


def test_the_users_lines_keep_their_spelling_and_meaning(findings):
    OUT.write_bytes(STYLED)
    config.write(str(OUT), findings)
    once = OUT.read_bytes()
    users = [line for line in once.splitlines() if b"# tune:" not in line and line != b"   version: 1"]
    assert users == STYLED.splitlines()
    options = resolve(config=OUT)
    assert (options["gc_gen0"], options["strict"], options["rope"]) == (7, True, "off")
    config.write(str(OUT), findings)
    assert OUT.read_bytes() == once


def test_a_link_stays_a_link(findings):
    OUT.symlink_to("real.yaml")
    config.write(str(OUT), findings)
    assert OUT.is_symlink() and enabled("real.yaml") == {"malloc", "dataloader"}


def test_a_failed_write_leaves_the_old_file(findings, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    OUT.write_text(ACCELERATE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(hyperacc.ConfigError, match="No space left"):
        config.write(str(OUT), findings)
    assert (OUT.read_text(), os.listdir()) == (ACCELERATE, [OUT.name])


@given(st.lists(st.text() | st.sampled_from(["\ncompile: on", "\u2028a: 1", "\udcff", "\x85"]), min_size=1))
def test_any_command_stays_a_comment(command):
    config.write(str(OUT), Findings(command))
    assert yaml.safe_load(OUT.read_text()) == {"hyperacc": {"version": 1, "all": False}}


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--out", "a.toml"], "", "tune writes YAML"),
        (["--out", "gone/a.yaml"], "", "cannot write there"),
        (["--out", "."], "", "not a regular file"),
        (["--out", "locked.yaml"], "", "read-only"),
        (["--html", "gone/a.html"], "", "cannot write there"),
        (["--html", "./hyperacc.yaml"], "", "the same file"),
        (["--steps", "3"], "", "at least 11"),
        ([], "a: [", "line 2"),
        ([], "hyperacc:\n  mallok: on", "Did you mean 'malloc'"),
        ([], "hyperacc:\n  version: 2", "newer hyperacc"),
        ([], '{"distributed_type": "NO"}', "cannot edit this layout"),
        ([], "hyperacc:\n  all: &on on\ndebug: *on", "cannot edit this layout"),
        ([], "hyperacc: {gc: off, # would be lost\n  strict: on}", "cannot edit this layout"),
    ],
)
def test_what_would_fail_later_is_refused_before_any_trial(flags, text, message, capsys):
    OUT.write_text(text)
    Path("locked.yaml").touch(0o444)
    assert main(["tune", *flags, "--", "touch", "ran"]) == 2
    assert message in capsys.readouterr().err
    assert (OUT.read_text(), sorted(os.listdir())) == (text, [OUT.name, "locked.yaml"])


def test_the_page_is_self_contained_and_shows_the_command_as_text(findings, monkeypatch):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    monkeypatch.setattr(
        findings, "command", ["python", "</pre><script>alert(1)</script>", "a&lt;b", "\udcff"]
    )
    parser.feed(page.render(findings, "<img src=x>.yaml").decode())
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & found.keys() for tag, found in tags)
    assert "python '</pre><script>alert(1)</script>' 'a&lt;b' '\\udcff'" in texts
    assert {summary.headline(findings), "slower", "Step time, ms", "Loss"} <= set(texts)
    stock, plan = findings.confirmation.comparison.before, findings.confirmation.comparison.after
    points = [len(found["points"].split()) for tag, found in tags if tag == "polyline"]
    assert points == [len(stock.turns), len(plan.turns), len(stock.losses), len(plan.losses)]


def test_a_feature_that_the_job_may_need_stays_on(findings):
    Path("plan.yaml").write_text("hyperacc:\n  voxel: Yes\n  rope: on\n")
    config.write("plan.yaml", findings)
    written = resolve(config="plan.yaml", environ={})
    assert (written["voxel"], written["rope"]) == ("on", "off")
