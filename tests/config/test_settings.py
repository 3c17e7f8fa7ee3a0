import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lidaraudit.errors import AuditError
from lidaraudit.settings.file import find_settings, load_settings, merge_settings
from lidaraudit.settings.options import OPTIONS, Settings, read_values
from tests.paths import ROOT

CLEAN = """\
paths = ["data/True"]  # = True
overrides = ["datamodule.trainval=True", 'x=False']
epochs = 1000000
drop-last = true
memory = "2GiB"

[thresholds]
min-points = 1000
"""


def load(content, name="lidaraudit.toml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings(Path(name)).values


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6").replace("= 1000", "= 1e3"),
        CLEAN.replace("1000000", '"1e6"'),
        CLEAN.replace("1000000", "1_000_000"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "TRUE"),
        CLEAN.replace("true", '"True"'),
        CLEAN.replace("drop-last", "drop_last").replace("min-points", "min_points"),
        CLEAN.replace('["data/True"]', '"data/True"'),
        "[tool.lidaraudit]\n" + CLEAN.replace("[thresholds]", "[tool.lidaraudit.thresholds]"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved):
    assert load(saved) == {
        "paths": (Path("data/True"),),
        "overrides": ("datamodule.trainval=True", "x=False"),
        "epochs": 1_000_000,
        "drop_last": True,
        "memory": 2 * 2**30,
        "thresholds": {"min-points": 1000},
    }


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("epoch = 3", "Did you mean epochs?"),
        ("[per-path-ignore]", "Did you mean per-path-ignores?"),
        ("epochs = 0", "whole number from 1"),
        ("epochs = 2.5", "whole number"),
        ("epochs = true", "whole number"),
        ("epochs = nan", "whole number"),
        ('epochs = "1,000"', "whole number"),
        ('epochs = "1e999999999"', "whole number"),
        ("full = 1", "true or false"),
        ("config = 3", "a path"),
        ("memory = 4", "unit"),
        ("drop-last = true\ndrop_last = false", "set twice"),
        ('[severities]\ntile-size = "fatal"', "tile-size is one of error, warning"),
        ("[thresholds]\nmin-points = 1\nmin_points = 2", "only once"),
        ("epochs = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("epochs = 3".encode("utf-16"), "UTF-8"),
        ("epochs = 3\n[tool.lidaraudit]\nseed = 1", "all at the top"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_the_cause(content, said):
    with pytest.raises(AuditError, match=r"lidaraudit\.toml") as error:
        load(content)
    assert said in str(error.value)


@pytest.mark.parametrize(("typed", "size"), [("4GB", 4e9), ("4G", 4 * 2**30), ("1.5 gib", 3 * 2**29), (2e6, 2e6)])
def test_sizes(typed, size):
    assert read_values({"memory": typed}, OPTIONS) == {"memory": size}


def test_the_nearest_file_is_found_and_its_paths_start_from_it(monkeypatch):
    load('[tool.lidaraudit]\npaths = ["data"]\nconfig = "c.yaml"', "team/pyproject.toml")
    Path("team/src/deep").mkdir(parents=True)
    Path("team/src/pyproject.toml").write_text('[project]\ndependencies = ["lidaraudit"]')
    Path("lidaraudit.toml").write_text("seed = 1")
    monkeypatch.chdir("team/src/deep")
    assert load_settings(find_settings()).values == {"paths": (Path("../../data"),), "config": Path("../../c.yaml")}
    Path("../../lidaraudit.toml").write_text("seed = 2")
    assert load_settings(find_settings()).values == {"seed": 2}


@pytest.mark.parametrize("key", ["out", "geojson"])
@pytest.mark.parametrize("target", ["../x", "a/../../x", "/x", "~/x", "link/x"])
def test_a_file_cannot_send_output_out_of_its_folder(key, target):
    assert load(f'{key} = "a/x"', "team/lidaraudit.toml") == {key: Path("team/a/x")}
    Path("team/link").symlink_to(Path.cwd())
    with pytest.raises(AuditError, match=f"give --{key}"):
        load(f'{key} = "{target}"', "team/lidaraudit.toml")


@pytest.mark.parametrize("key", ["out", "geojson"])
def test_a_folder_with_the_name_of_a_tilde_never_becomes_the_home_folder(key):
    stored = load(f'{key} = "./~/x"')
    assert getattr(Settings(**read_values(stored, OPTIONS)), key).absolute() == Path.cwd() / "~" / "x"


def test_what_is_given_wins():
    stored = load(CLEAN + "max-points = 5000\n")
    given = {"epochs": 3, "drop_last": False, "overrides": ["x=1"], "thresholds": {"min_points": 7}}
    merged = merge_settings(stored, read_values(given, OPTIONS))
    assert (merged["epochs"], merged["drop_last"]) == (3, False)
    assert merged["overrides"] == ("datamodule.trainval=True", "x=1")
    assert merged["thresholds"] == {"min-points": 7, "max-points": 5000}


def test_a_files_overrides_do_not_follow_another_config():
    stored = load('config = "configs"\noverrides = ["experiment=semantic/dales"]')
    assert merge_settings(stored, {"config": Path("run/.hydra/config.yaml")})["overrides"] == ()
    assert merge_settings(stored, {"config": Path.cwd() / "configs"})["overrides"] == ("experiment=semantic/dales",)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from(["=", "= True", "=FALSE", "#", '"', "'", "'''", "\\", "\n", " "])).map("".join))
)
def test_text_is_never_taken_for_a_boolean(tmp_path_factory, overrides):
    file = tmp_path_factory.getbasetemp() / "strings.toml"
    assert load(f"overrides = {json.dumps(overrides)}\nfull = True", file) == {
        "overrides": tuple(overrides),
        "full": True,
    }


def test_the_docs_have_every_setting_and_a_working_example():
    page = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [name for name in OPTIONS if OPTIONS[name].in_file and f"`{name.replace('_', '-')}`" not in page] == []
    assert "severities" in load(page.split("```toml\n")[1].split("```")[0])
