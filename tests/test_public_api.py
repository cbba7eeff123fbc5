"""What editors see of the package, and what programs written against the first release may use."""

import importlib
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import fedgtv
from fedgtv.support.released_paths import MOVED

ROOT, RELEASE = Path(__file__).parents[1], "e73e6a4"
SCRIPT = """
import fedgtv

data = fedgtv.datasets.clustered_regression(n_clients=20)
run = fedgtv.simulate(data, alpha=0.1, conditions={"dropout": 0.1}, evaluate_every=5)
print(run.curves, run.baselines["local"].predict(0, []), fedgtv.load_run("a").clusters)
fedgtv.methods.Ditto(strength=0.1)
fedgtv.simulat(data)  # wrong
fedgtv.simulate(data, conditons={})  # wrong
print(run.clusterz)  # wrong
fedgtv.methods.Dito()  # wrong
"""


def released(*arguments):
    """The output of git, or nothing in a copy without the history."""
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_mypy_flags_misspellings_in_a_users_script_and_nothing_else(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "script.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"script.py:(\d+): error", output))) == wrong, output


@pytest.mark.parametrize("name", fedgtv.__all__)
def test_a_public_name_is_documented(name):
    thing = getattr(fedgtv, name)
    text = inspect.getdoc(thing)
    assert text
    if inspect.isfunction(thing):
        assert all(f"\n{section}\n---" in text for section in ("Parameters", "Returns", "Examples"))


@pytest.mark.parametrize("path", MOVED)
def test_a_released_import_path_gives_the_module_that_it_became(path):
    assert importlib.import_module(path) is importlib.import_module(MOVED[path])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", released("grep", "-l", "^```python", RELEASE, "--", "README.md", "docs").split()
)
def test_the_released_manuals_examples_run_unchanged(page, tmp_path, monkeypatch):
    examples = re.findall(r"^```python\n(.*?)^```", released("show", page), re.DOTALL | re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    assert examples
    for example in examples:
        exec(compile(example, page, "exec"), vars(script))
