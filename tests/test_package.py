"""The package as it is imported and installed."""

import ast
import shutil
import sys
import sysconfig
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from tests.support.pool import ROOT
from tests.support.processes import execute

MAY_IMPORT = {
    "config": {"core"},  # for the length of a coefficient table
    "core": set(),
    "optim": {"core"},
    "mcore": {"core"},
    "hosts": {"core", "mcore"},
    "plugin": {"core", "optim", "mcore", "hosts", "flag_files"},
    "cpu": set(),
    "flag_files": set(),
    "cli": {"core", "optim", "mcore", "hosts", "plugin", "cpu", "flag_files"},
}


def test_imports_run_one_way():
    for path in (ROOT / "mindspeed_muon").glob("*/**/*.py"):
        layer = path.relative_to(ROOT / "mindspeed_muon").parts[0]
        if path == ROOT / "mindspeed_muon/mcore/__init__.py":
            continue  # the public build_optimizer finds the host itself
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}".split(".") for alias in node.names]
                layers = {name[1] for name in names if name[0] == "mindspeed_muon"} & MAY_IMPORT.keys()
                assert layers <= {layer, "config"} | MAY_IMPORT[layer], path


def test_no_test_file_is_imported_by_another_file():
    imported = []
    for path in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = getattr(node, "module", None) or ""
                imported += [(path.name, f"{package}.{alias.name}") for alias in node.names]
    assert ("conftest.py", "tests.support.pool.Ranks") in imported
    assert [(file, name) for file, name in imported if ".test_" in f".{name}"] == []


def test_importing_the_package_or_the_feature_imports_no_host():
    code = (
        "import sys, mindspeed_muon, mindspeed_muon.plugin; print([m for m in sys.modules if m.startswith('megatron')])"
    )
    assert execute([sys.executable, "-c", code]) == (0, "[]\n")


@pytest.mark.parametrize(
    ("version", "works"), [("2.1.0", False), ("2.6.0+cpu", True), ("2.7.0a0+7c8ec84.nv25.03", True)]
)
def test_torchs_version_is_checked_when_the_core_is_imported(version, works):
    status, output = execute(
        [sys.executable, "-c", f"import torch; torch.__version__ = {version!r}; import mindspeed_muon.core"]
    )
    assert (status == 0, f"needs torch 2.6 or later, and this environment has {version}" in output) == (
        works,
        not works,
    )


def test_an_installed_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "mindspeed_muon", source / "mindspeed_muon")
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    status, output = execute([*pip, "--target", site, source])
    assert status == 0, output
    shutil.rmtree(source)
    # With no bound, pip has no reason to replace a cluster's torch, whichever build that is.
    requirements = PathDistribution(next(site.glob("*.dist-info"))).requires
    assert [requirement for requirement in requirements if "extra" not in requirement] == ["torch"]
    # megatron-core 0.21 imports Triton without declaring it, and a CPU build of torch brings none.
    linux = {"extra": "megatron", "python_version": "3.12", "sys_platform": "linux"}
    brought = {each.name for each in map(Requirement, requirements) if each.marker and each.marker.evaluate(linux)}
    assert {"megatron-core", "triton", "pyyaml", "psutil"} <= brought

    # -S keeps an editable install of the checkout out of sight.
    others = [path for path in sys.path if "-packages" in path or path == sysconfig.get_path("purelib")]
    command = [
        sys.executable,
        "-S",
        site / "bin/mindspeed-muon",
        "train",
        "--nproc-per-node",
        "1",
        "--train-iters",
        "2",
    ]
    status, output = execute(command, cwd=tmp_path, PYTHONPATH=":".join([str(site), *others]))
    assert status == 0 and "validation loss" in output, output


@pytest.mark.parametrize("command", ["train", "check", "bench --megatron", __file__])
def test_without_megatron_a_command_says_what_to_install(command):
    hidden = "import sys; sys.modules['megatron'] = None; from mindspeed_muon.cli import main; sys.exit(main())"
    status, output = execute([sys.executable, "-c", hidden, *command.split()])
    assert status and len(output.splitlines()) == 1 and 'pip install ".[megatron]"' in output, output


def test_a_megatron_that_lacks_one_of_its_imports_gets_the_same_advice(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/__init__.py").write_text("import an_undeclared_package")
    status, output = execute([sys.executable, "-m", "mindspeed_muon", "train", "--nproc-per-node", "1"], [tmp_path])
    assert status == 1 and "Traceback" not in output, output
    assert "an_undeclared_package" in output and 'pip install ".[megatron]"' in output
