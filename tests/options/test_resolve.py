import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperacc import ConfigError
from hyperacc.options import FEATURES, pin_options, resolve
from hyperacc.options.resolve import for_framework
from hyperacc.options.sources import Origin
from hyperacc.options.table import OPTIONS
from tests.helpers import python


def test_each_source_beats_those_below_it():
    Path("a.yaml").write_text("rmsnorm: off\ngc_gen0: 1\n")
    environ = {"HA_USE_ALL": "0"}
    assert resolve(environ={})["rmsnorm"] == "auto"
    for name, value, expected in [
        ("HA_USE_ALL", "0", "off"),
        ("HA_USE_ALL_HOOKS", "1", "auto"),
        ("HA_CONFIG", "a.yaml", "off"),
        ("HA_USE_RMSNORM", "1", "on"),
    ]:
        environ[name] = value
        options = resolve(environ=environ)
        assert options["rmsnorm"] == expected
    assert options.sources["rmsnorm"] == "HA_USE_RMSNORM"
    assert options.sources["gc_gen0"] == "a.yaml, line 2"
    assert resolve({"rmsnorm": False}, environ=environ)["rmsnorm"] == "off"
    assert not resolve({"rmsnorm": True}, environ=environ | {"HA_DISABLE": "1"}).any_enabled


@pytest.mark.parametrize(
    ("keywords", "environ", "expected"),
    [
        ({}, {}, ("default", Origin.DEFAULT, False)),
        ({"rope": True}, {}, ("keyword", Origin.KEYWORD, False)),
        ({"all": True}, {}, ("all (keyword)", Origin.KEYWORD, True)),
        ({}, {"HA_USE_ROPE": "1"}, ("HA_USE_ROPE", Origin.VARIABLE, False)),
        ({}, {"HA_USE_ALL": "1"}, ("HA_USE_ALL", Origin.VARIABLE, True)),
        ({}, {"HA_CONFIG": "HA_a.yaml"}, ("all_hooks (HA_a.yaml, line 1)", Origin.FILE, True)),
    ],
)
def test_a_source_is_text_with_an_origin_and_both_survive_a_pickle(keywords, environ, expected):
    Path("HA_a.yaml").write_text("all_hooks: on\n")
    options = resolve(keywords, environ=environ)
    copy = pickle.loads(pickle.dumps(options))
    assert copy == options
    for source in (options.sources["rope"], copy.sources["rope"]):
        assert (f"{source}", source.origin, source.inherited) == expected


def test_perception_is_short_for_its_features_in_the_same_place():
    def values(*args, **environ):
        options = resolve(*args, default_set=False, environ=environ)
        return [options[name] for name in ("voxel", "sparse_conv", "rasterizer", "conv")]

    Path("a.yaml").write_text("Perception: Yes\nvoxel: off\n")
    assert values({}, "a.yaml") == ["off", "on", "on", "off"]
    assert values({}, "a.yaml", HA_USE_ALL="1", HA_USE_SPARSE_CONV="0") == ["off", "off", "on", "auto"]
    assert values({"rasterizer": False}, "a.yaml", HA_USE_PERCEPTION="1") == ["on", "on", "off", "off"]
    assert values({"perception": False, "all": True}, HA_USE_VOXEL="1") == ["off", "off", "off", "auto"]
    options = pickle.loads(pickle.dumps(resolve({"bev_pool": True}, "a.yaml", environ={})))
    assert options.sources["sparse_conv"] == "perception (a.yaml, line 1)"
    assert options.must_act("bev_pool") and not options.must_act("sparse_conv")


def test_a_pin_has_the_last_word_until_it_is_removed():
    asked, fixed = [], resolve({"lightning": True, "gc_gen0": 1})
    pin_options(lambda options, config: asked.append((options["gc_gen0"], config)) or fixed)
    try:
        assert resolve({"gc_gen0": 2}, "") is fixed and asked == [(2, "")]
        assert resolve(environ={"HA_DISABLE": "1"}) is for_framework("lightning") is fixed
        assert resolve({"gc_gen0": 2}, pinned=False)["gc_gen0"] == 2
    finally:
        pin_options(None)
    assert resolve({"gc_gen0": 2})["gc_gen0"] == 2


def test_disable_works_beside_a_broken_file_and_variable():
    assert not resolve(environ={"HA_DISABLE": "yes", "HA_CONFIG": "gone.yaml", "HA_GC_GEN0": "x"}).any_enabled


def test_masters_reach_only_their_features():
    hooks = resolve(default_set=False, environ={"HA_USE_ALL_HOOKS": "1"})
    everything = resolve(default_set=False, environ={"HA_USE_ALL": "1"})
    for feature in FEATURES:
        assert hooks.enabled(feature.name) == (feature.hook and feature.in_default_set)
        assert everything[feature.name] == ("auto" if feature.in_default_set else "off")


def test_naming_a_feature_leaves_the_others_at_their_default():
    assert resolve({"compile": True}, environ={})["gc"] == "auto"
    alone = resolve({"all": False, "compile": True}, environ={"HA_USE_ALL_HOOKS": "1"})
    assert [f.name for f in FEATURES if alone.enabled(f.name)] == ["compile"]


@given(
    st.sampled_from([("1", "0"), ("true", "false"), ("yes", "no"), ("on", "off")]),
    st.booleans(),
    st.randoms(use_true_random=False),
    st.text(" \t", max_size=2),
)
def test_booleans_in_any_case_with_spaces(words, truth, random, space):
    word = space + "".join(random.choice([c, c.upper()]) for c in words[not truth]) + space
    options = resolve(environ={"HA_STRICT": word, "HA_USE_GC": word})
    assert (options["strict"], options["gc"]) == (truth, "on" if truth else "off")


def test_empty_means_unset():
    options = resolve({"compile_dynamic": None}, environ={"HA_USE_GC": " ", "HA_COMPILE_DYNAMIC": ""})
    assert (options["gc"], options["compile_dynamic"]) == ("auto", None)


@pytest.mark.parametrize(
    ("keywords", "environ", "words"),
    [
        ({"compile_mod": "x"}, {}, ["compile_mod", "'compile_mode'"]),
        ({"compile_mode": "max-autotun"}, {}, ["max-autotun", "reduce-overhead", "mean 'max-autotune'"]),
        ({}, {"HA_USE_GC": "ture"}, ["HA_USE_GC", "ture", "on/off", "mean 'true'"]),
        ({}, {"HA_GC_GEN0": "-1"}, ["HA_GC_GEN0", "-1", "from 0"]),
        ({"dataloader_workers": True}, {}, ["dataloader_workers", "whole number"]),
        ({"dataloader_prefetch": 0}, {}, ["other than 0"]),
        ({"gc_gen0": 1.5}, {}, ["1.5"]),
    ],
)
def test_a_bad_value_names_itself_and_what_is_allowed(keywords, environ, words):
    with pytest.raises(ConfigError) as error:
        resolve(keywords, environ=environ)
    assert all(word in str(error.value) for word in words), error.value


@given(st.sampled_from(sorted(OPTIONS)), st.text() | st.integers() | st.floats() | st.lists(st.none()))
def test_any_value_is_read_or_refused_clearly(name, value):
    try:
        options = resolve({name: value}, environ={})
    except ConfigError as error:
        assert name in str(error)
    else:
        assert options.values.keys() == options.sources.keys()


def test_only_variables_close_to_ours_warn():
    environ = {"HA_USE_RMSNROM": "1", "HA_COMPILE": "1", "HA_TOKEN": "x", "HA_URL": "y", "HA_USE_SSL": "1"}
    warnings = resolve(environ=environ).warnings
    assert len(warnings) == 2
    assert "HA_USE_COMPILE" in warnings[0]
    assert "HA_USE_RMSNORM" in warnings[1]


def test_importing_hyperacc_does_not_import_torch():
    python("import sys, hyperacc; hyperacc.undo(); hyperacc.report(); assert 'torch' not in sys.modules")
