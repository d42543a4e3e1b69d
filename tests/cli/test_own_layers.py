"""The command opens models with a user's own layers, but only when the user has asked for them."""

import sys

import pytest

from layerbook.layers import base

SOURCE = """
import layerbook as lb

@lb.register
class HalveLayer(lb.Layer):
    def lower(self, scope, x):
        return x[:, ::2]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(base, "REGISTRY", base.REGISTRY.copy())
    (tmp_path / "halving.py").write_text(SOURCE)
    (tmp_path / "model.json").write_text('{"class": "HalveLayer", "input_shape": [6]}')
    yield
    sys.modules.pop("halving", None)


@pytest.mark.parametrize(
    "words",
    [
        ["show", "model.json", "--import", "halving"],
        ["--import", "halving", "show", "model.json"],
        ["show", "--import=json", "--import", "./halving.py", "model.json"],
    ],
)
def test_a_module_is_imported_when_it_is_named(command, words):
    status, _, errors = command("show", "model.json")
    assert status == 2 and "--import MODULE" in errors and "halving" not in sys.modules
    status, output, _ = command(*words)
    assert status == 0 and "1x6 -> 1x3" in output


def test_an_installed_packages_entry_point_is_imported(command, tmp_path, monkeypatch):
    (record := tmp_path / "halving-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: halving\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[layerbook.layers]\nbad = absent\nmine = halving\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, output, errors = command("show", "model.json")
    assert status == 0 and "1x6 -> 1x3" in output and "entry point bad (absent)" in errors


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "No module named 'absent'"),
        ("absent.py", "there is no such file"),
        ("json.py", "another module is named json"),
        ("broken", "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_imported_is_an_error(command, tmp_path, name, message):
    (tmp_path / "json.py").touch(), (tmp_path / "broken.py").write_text("1 / 0")
    status, _, errors = command("show", "model.json", "--import", name)
    assert status == 2 and message in errors
