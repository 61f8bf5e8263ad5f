"""The requirements match the source's imports, and constraints.txt pins them."""

import ast
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import LIBRARIES, ROOT

PACKAGES_BY_MODULE = {"yaml": "pyyaml"}
INDIRECT_REQUIREMENTS = {"jinja2"}  # optional for transformers, which needs it for chat templates
PLATFORMS = ("linux", "x86_64"), ("win32", "AMD64"), ("darwin", "arm64")


def parse_requirements(text, platform=PLATFORMS[0]):
    """Return each package's version specifier on `platform`."""
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    environment = {"sys_platform": platform[0], "platform_machine": platform[1]}
    requirements = [Requirement(line) for line in lines if line]
    assert not any(requirement.url for requirement in requirements)
    applicable = (r for r in requirements if not r.marker or r.marker.evaluate(environment))
    return {canonicalize_name(r.name): r.specifier for r in applicable}


RANGES = parse_requirements((ROOT / "requirements.txt").read_text("utf-8"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRA_RANGES = parse_requirements("\n".join(PROJECT["optional-dependencies"]["benchmarks"]))


def find_pins_out_of_range(pins):
    return [n for n in pins.keys() & RANGES if str(pins[n]).removeprefix("==") not in RANGES[n]]


def test_requirements_match_source_imports():
    scripts, imported = list(ROOT.glob("*.py")), set()
    for file in scripts + [file for name in LIBRARIES for file in (ROOT / name).rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    local_modules = {*LIBRARIES, *(script.stem for script in scripts), *sys.stdlib_module_names}
    packages = {
        canonicalize_name(PACKAGES_BY_MODULE.get(module, module))
        for module in imported - local_modules
    }
    assert packages | INDIRECT_REQUIREMENTS == RANGES.keys() | EXTRA_RANGES.keys()


def test_requirements_exclude_next_major_version():
    assert [name for name in RANGES if "9999" in RANGES[name]] == ["regex"]  # versioned by date


@pytest.mark.parametrize("platform", PLATFORMS)
def test_constraints_pin_every_requirement_but_torch(platform):
    pins = parse_requirements((ROOT / "constraints.txt").read_text("utf-8"), platform)
    assert RANGES.keys() - pins.keys() == {"torch"}
    assert find_pins_out_of_range(pins) == []
