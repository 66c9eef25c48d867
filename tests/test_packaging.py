import configparser
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cdvae_pyro as cp

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    # A copy, because building leaves files behind in the source tree.
    source, caches = tmp_path / "source", shutil.ignore_patterns(".*", "__pycache__", "cache")
    for folder in ("cdvae_pyro", "benchmarks"):
        shutil.copytree(ROOT / folder, source / folder, ignore=caches)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "models", "guides"):
        shutil.copy(ROOT / name, source, follow_symlinks=False)
    expected = {p.relative_to(source).as_posix() for p in source.glob("cdvae_pyro/**/*.*")}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(build, cwd=source, check=True, capture_output=True)

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        scripts = archive.read(f"cdvae_pyro-{cp.__version__}.dist-info/entry_points.txt").decode()
    assert names == expected
    assert {"cdvae_pyro/py.typed", "cdvae_pyro/report/report.html.jinja"} <= names
    assert "cdvae-pyro = cdvae_pyro.cli:main" in scripts


def test_every_requirement_has_a_portable_pin_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    versions = {canonicalize_name(name): version for name, version in pins}
    assert not any("+" in version for version in versions.values())
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    for requirement in map(Requirement, " ".join(lists).split()):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "cdvae_pyro", "--version"]
    assert subprocess.check_output(command, text=True).split() == ["cdvae-pyro", cp.__version__]
