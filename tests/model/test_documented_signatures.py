"""The signatures in docs/python.md are those of the code."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest

from tests.support import ROOT


def read_documented_signatures():
    package = None
    for line in (ROOT / "docs/python.md").read_text("utf-8").splitlines():
        if header := re.match(r"\| In `(\w+)`", line):
            package = header[1]
        elif row := re.match(r"\| `([\w.]+)\((.*?)\)` \|", line):
            yield f"{package}.{row[1]}", row[2]


def format_parameter(parameter):
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    if parameter.default is parameter.empty:
        return parameter.name
    if inspect.isfunction(parameter.default):
        return f"{parameter.name}={parameter.default.__name__}"
    if isinstance(parameter.default, Path):
        return f"{parameter.name}={parameter.default.as_posix()!r}"
    return f"{parameter.name}={parameter.default!r}"


@pytest.mark.parametrize(("name", "documented"), list(read_documented_signatures()))
def test_documented_signature_matches_code(name, documented):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    actual = [format_parameter(parameter) for parameter in parameters if parameter.name != "self"]
    assert ", ".join(actual) == documented
