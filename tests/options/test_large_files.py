"""Any config file under the size limit is read with work linear in its size, or refused with the cause."""

import cProfile
import json
import pstats
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ConfigError
from hyperacc.options import files, resolve, toml


def read(name, text):
    Path(name).write_text(text)
    return resolve(config=name, environ={})


def lines(pattern, count):
    return "".join(pattern.format(i=i, group=i // 50) + "\n" for i in range(count))


def work(name, text):
    """The calls that reading makes, of Python and C functions, and how many of them search the text."""
    with cProfile.Profile() as profile:
        assert read(name, text)["gc"] == "off"
    stats = pstats.Stats(profile)
    searches = sum(found[1] for (_, _, function), found in stats.stats.items() if "'search'" in function)
    return stats.total_calls, searches


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.toml", lambda n: lines("[t{i}]\nkey = 1", n) + "[hyperacc]\ngc = false"),
        ("a.toml", lambda n: lines("[t{group}.u{i}]\nkey{i} = 1", n) + "[hyperacc]\ngc = false"),
        ("a.toml", lambda n: lines("[[t]]\na.b{i} = [1, 2]", n) + "[hyperacc]\ngc = false"),
        ("a.toml", lambda n: "hyperacc.gc = false\n[profiling]\n" + lines("profile_freq{i} = 1", n)),
        ("a.yaml", lambda n: lines("t{i}:\n  key: [1]", n) + "hyperacc: {gc: off}"),
        ("a.yaml", lambda n: "b: &b {x: 1}\n" + lines("t{i}: {{<<: *b}}", n) + "hyperacc: {gc: off}"),
        ("a.json", lambda n: json.dumps({"hyperacc": {"gc": False}, "ids": list(range(n))})),
    ],
)
def test_four_times_the_file_is_at_most_four_times_the_work(name, make):
    read(name, make(1))  # imports the parser
    (few_calls, few_searches), (calls, searches) = work(name, make(200)), work(name, make(800))
    assert calls < 4.4 * few_calls
    assert searches == few_searches  # one search for each key would be quadratic, though a single call


def test_twenty_thousand_tables_are_read_and_an_option_keeps_its_line():
    options = read("a.toml", lines("[t{group}.u{i}]\ngc = 1", 20_000) + "[hyperacc]\ngc = false\n")
    assert (options["gc"], options.sources["gc"]) == ("off", "a.toml, line 40002")


def test_only_the_first_unknown_keys_are_checked_for_typing_mistakes():
    options = read("a.toml", "[hyperacc]\n[profiling]\n" + lines("profile_record_shapes{i} = 1", 1000))
    assert len(options.warnings) == 100 and "Did you mean" in options.warnings[0]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.toml", lambda: "\n" + "a." * 400_000 + "a = 1", "line 2: nested too deeply"),
        ("a.toml", lambda: "[" + '"a" . ' * 100_000 + "a]", "line 1: nested too deeply"),
        ("a.toml", lambda: "x = {" + "a." * 400_000 + "a = 1}", "line 1: nested too deeply"),
        ("a.toml", lambda: "x = " + "[{a = " * 100_000, "line 1: nested too deeply"),
        ("a.toml", lambda: lines("[t{i}" + ".a" * 19 + "]", 20_000), "line 5001: more than 100,000 keys"),
        ("a.toml", lambda: "gc = 0x" + "f" * 1_000_000, "line 1: a key or number has over 1,000 characters"),
        ("a.yaml", lambda: lines("k{i}: 1", 80_000), "more than 30,000 keys, values and separators"),
        ("a.json", lambda: json.dumps({"x": [1] * 300_000}), "more than 30,000 keys, values and separators"),
        ("a.yaml", lambda: "x: " + "[" * 1_000_000, "line 1: nested too deeply"),
        ("a.yaml", lambda: "x:\n" + "- " * 400_000, "line 2: nested too deeply"),
        ("a.yaml", lambda: f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 1000}]", "line 2: its aliases expand"),
        (
            "a.yaml",
            lambda: f"%TAG !e! {'x' * 50_000}\n---\nb: [{'!e!a 1, ' * 5000}]",
            "line 1: a %TAG prefix",
        ),
    ],
)
def test_a_file_that_would_be_slow_to_parse_is_refused(name, make, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        read(name, make())


def test_keys_that_are_sections_do_not_grow_with_their_depth():
    read("a.yaml", "name: {{ template }}\nx: " + "{" * 30 + "a" + "}" * 30 + "\nhyperacc:")
    assert max(map(len, files.read_entries("a.yaml")["x"].value)) < 20


def test_merged_sections_have_pyyamls_precedence():
    text = (
        "a: &a {gc_gen0: 1}\nb: &b {gc_gen0: 2, gc_gen1: 2, gc_gen2: 2}\nhyperacc: {<<: [*a, *b], gc_gen2: 3}"
    )
    options, expected = read("a.yaml", text), yaml.safe_load(text)["hyperacc"]
    assert {name: options[name] for name in expected} == expected


#: Values whose text looks like keys, headers, comments or deep nesting.
DECOYS = [
    '"""\n[hyperacc]\ngc = 1 \\"""\n"""',
    "'''\ngc = 1\n''''",
    '"a \\" # [[[ gc = "',
    "'C:\\'",
    f'"{"a." * 50}"',
    "[\n  [1.5],  # gc = ]\n  ['gc'],\n]",
    "{gc = 1, hyperacc = {gc = 2}}",
    "1979-05-27 07:32:00.5",
    '""',
]


@given(
    st.lists(st.sampled_from(DECOYS), max_size=5),
    st.sampled_from(["[hyperacc]\n# gc = 1\ngc = 0", "[ \"hyperacc\" ]\n'gc'=0", "[hyperacc]\n\n  GC = 0"]),
)
def test_an_option_has_its_own_line_whatever_stands_above_it(decoys, section):
    above = "".join(f"[t{i}]\ngc = {decoy}\n" for i, decoy in enumerate(decoys))
    text = above + section
    assert toml.tomllib.loads(text).keys() == {"hyperacc", *(f"t{i}" for i in range(len(decoys)))}
    assert read("a.toml", text).sources["gc"] == f"a.toml, line {len(text.splitlines())}"
