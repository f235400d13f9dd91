"""The systems that docs/install.md names. The slow tests need a package index."""

import json
import sys

import pytest
from helpers import ROOT, run
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from procgen_kit.cli.app import main


def manylinux(machine):
    """Return the tags that glibc 2.28 accepts. pip adds the older ones to manylinux2014."""
    versions = ["2014", *(f"_2_{minor}" for minor in range(5, 29))]
    return [f"manylinux{version}_{machine}" for version in versions]


SYSTEMS = {
    "linux-x86_64": (manylinux("x86_64"), "Linux", "x86_64"),
    "linux-aarch64": (manylinux("aarch64"), "Linux", "aarch64"),
    "macos-arm64": (["macosx_14_0_arm64"], "Darwin", "arm64"),
}


def applies(requirement, markers, extras=()):
    marker = requirement.marker
    return not marker or any(marker.evaluate(markers | {"extra": e}) for e in ("", *extras))


@pytest.fixture(scope="module")
def new_pip(tmp_path_factory):
    """Return the environment for a pip whose dry run fetches metadata and not whole wheels."""
    folder = tmp_path_factory.mktemp("pip")
    run([sys.executable, "-m", "pip", "install", f"--target={folder}", "pip>=26.3"])
    return {"PYTHONPATH": folder}


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
@pytest.mark.parametrize("system", SYSTEMS)
def test_requirements_resolve_to_wheels(system, python, new_pip, tmp_path):
    """pip evaluates markers for the Python that runs it, so the test follows the dependencies."""
    tags, name, machine = SYSTEMS[system]
    markers = {"platform_system": name, "sys_platform": name.lower(), "platform_machine": machine}
    markers |= {"python_version": python, "python_full_version": f"{python}.9"}
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "--quiet"]
    command += ["--no-deps", "--only-binary=:all:", "--use-feature=fast-deps", "--report=-"]
    command += [f"--target={tmp_path}", f"--python-version={python}.9"]
    command += [f"--platform={tag}" for tag in tags]
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if line and line[0] != "#"]
    needs, found = [pin for pin in pins if applies(pin, markers)], {}
    while needs:
        if new := [need for need in needs if canonicalize_name(need.name) not in found]:
            asked = [f"{need.name}{need.specifier}" for need in new]
            report = json.loads(run([*command, *asked], env=new_pip).stdout)
            wheels = [each["metadata"] for each in report["install"]]
            found |= {canonicalize_name(wheel["name"]): wheel for wheel in wheels}
        further = []
        for need in needs:
            wheel = found[canonicalize_name(need.name)]
            assert wheel["version"] in need.specifier, f"{need} conflicts with {wheel['version']}"
            if need in new or need.extras:
                theirs = map(Requirement, wheel.get("requires_dist", []))
                further += [each for each in theirs if applies(each, markers, need.extras)]
        needs = further
    assert {"envpool", "llvmlite", "ray", "torch"} <= found.keys()


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL 2"):
        main()
