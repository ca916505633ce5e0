from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ConfigError
from hyperacc.options import resolve
from tests.helpers import python

YAML = "# café\nhyperacc:\n  compile: true\n  compile_mode: max-autotune\n  gc_gen0: 010\n"
TOML = '# café\n[hyperacc]\ncompile = true\ncompile_mode = "max-autotune"\ngc_gen0 = 10\n'
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


def read(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return resolve(config=Path(name), environ={})


@pytest.mark.parametrize(("name", "text"), [("a.yaml", YAML), ("A.TOML", TOML)])
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        str.upper,
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: f"\ufeff{text}".encode("utf-32-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text + "\x1a",
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \t\r"),
        lambda text: text.replace("compile_mode", "Compile-Mode").rstrip(),
        lambda text: text.replace("hyperacc:\n", "").replace("[hyperacc]\n", ""),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, text, save):
    options = read(name, save(text))
    assert (options["compile"], options["compile_mode"], options["gc_gen0"]) == ("on", "max-autotune", 10)


@pytest.mark.parametrize(
    "text",
    [
        "%YAML 1.0\n---\nhyperacc: {report: a}",
        "%YAML 1.3\n%TAG !e! tag:e,2000:\n--- !!map\nhyperacc: {report: !!str 010}\n...\n",
        "hyperacc: {report: http://a/b}",
        "hyperacc: {gc:, report: a:b, strict:}",
        'hyperacc: {profiling:{profile_ranks:[0,1]},"report":a}',
        "name: &key report\nhyperacc:\n  *key: a",
        "hyperacc:\x85  report: a # comment\u2028  gc: off",
        "a: &a x\u2028hyperacc: {report: *a\u2028}",
    ],
)
def test_yaml_ends_its_tokens_where_pyyaml_does(text):
    assert read("a.yaml", text)["report"] == yaml.safe_load(text)["hyperacc"]["report"]


def test_an_alias_means_the_last_anchor_of_its_name(recwarn):
    assert read("a.yaml", "a: &x on\nb: &x off\nhyperacc: {gc: *x}")["gc"] == "off"
    assert not recwarn


def test_only_a_yaml_file_loads_a_yaml_library():
    Path("a.toml").write_text(TOML)
    Path("a.yaml").write_text(YAML)
    done = python("""
        import sys, hyperacc.auto, hyperacc.engine
        for config in (None, "a.toml", "a.yaml"):
            hyperacc.options.resolve(config=config)
            print(*{"yaml", "ruamel.yaml"} & sys.modules.keys())
    """)
    assert done.stdout == "\n\nruamel.yaml\n"


def test_other_sections_are_ignored():
    assert read("a.yaml", "optimizer: adamw\nhyperacc:\n  gc: no\n")["optimizer"] == "auto"
    assert read("a.toml", '[job]\nx = 1\n[optimizer]\nname = "AdamW"\n')["optimizer"] == "auto"


def test_empty_files_and_merge_keys():
    assert read("a.yaml", "# nothing\n")["gc"] == read("b.yaml", "hyperacc:\n")["gc"] == "auto"
    options = read("c.yaml", "base: &b {gc: off, strict: on}\nhyperacc:\n  <<: *b\n  gc: on\n")
    assert (options["gc"], options["strict"]) == ("on", True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "gc: on\ncompil: on\n", "a.yaml, line 2: unknown option 'compil'. Did you mean 'compile'"),
        ("a.toml", "[hyperacc]\n\ngc_mode = 'off'\n", "a.toml, line 3: gc_mode cannot be 'off'"),
        ("a.yaml", "gc: on\n\nGC: off\n", "line 3: 'GC' is already set at a.yaml, line 1"),
        ("a.yaml", "gc: on\n\tstrict: on\n", "a.yaml, line 2"),
        ("a.toml", "gc = true\nstrict = \n", "a.toml, line 2"),
        ("a.yaml", "- gc\n", "line 1: expected `name: value`"),
        ("a.yaml", "hyperacc: on\n", "must be a section"),
        ("a.yaml", "gc:\n  mode: custom\n", "gc cannot be a section"),
        ("a.yaml", "gc: on\n---\ngc: off\n", "line 3: a second YAML document"),
        ("a.yaml", "report: café.json\n".encode("cp1252"), "line 1: the value of 'report' is not UTF-8"),
        ("a.yaml", "gc: on\n\0", "line 2: holds a NUL byte"),
        ("a.yaml", "a: &a [*a]\n", "aliases expand"),
        pytest.param("a.yaml", BOMB, "aliases expand", id="bomb"),
        pytest.param("a.yaml", "a: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("a.yaml", "#" * (2**20 + 1), "larger than 1 MB", id="large"),
        pytest.param("a.toml", "memory_budget_mb = 1" + "0" * 400, "memory_budget_mb cannot be", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(name, content, message):
    with pytest.raises(ConfigError) as error:
        read(name, content)
    assert message in str(error.value)


@pytest.mark.parametrize("path", ["gone.yaml", "."])
def test_an_unreadable_file_is_named(path):
    with pytest.raises(ConfigError, match="cannot read the config file"):
        resolve(environ={"HA_CONFIG": path})


def test_yaml_tags_construct_nothing():
    with pytest.raises(ConfigError, match="report cannot be"):
        read("a.yaml", "report: !!python/object/apply:os.mkdir [made]\n")
    assert not Path("made").exists()


@given(
    st.sampled_from(["a.yaml", "a.toml"]),
    st.binary(max_size=40) | st.text("gc:=[]{}&*<!-?'\"# \n\ton1", max_size=40),
)
def test_any_bytes_are_read_or_refused_clearly(name, content):
    try:
        assert read(name, content)["gc"] in ("on", "off", "auto")
    except ConfigError as error:
        assert name in str(error)
