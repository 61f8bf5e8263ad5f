"""The source files that a run uses, and their checksums."""

import ast
import functools
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# One import statement, at any indentation, with any parenthesized continuation lines.
IMPORT_PATTERN = re.compile(rb"(?m)^[ \t]*((?:from [\w.]+ )?import (?:\([^)]*\)|.*))")
COMMENT_PATTERN = re.compile(rb'(?ms)^ *""".*?"""|(^ *|  )# [^\n]*')  # docstrings too


@functools.cache
def read_sources(script: Path) -> dict[str, bytes]:
    """Return `script` and every file under its directory that it imports, directly or not, by
    relative path. The first result is cached, because the user may edit the files during a run."""
    sources, pending_names, visited_names = {}, {script.name}, set()
    while pending_names:
        name = pending_names.pop()
        visited_names.add(name)
        path = script.parent / name
        if path.is_file():
            sources[name] = path.read_bytes()
            for module_parts in iter_imports(sources[name], package=name.split("/")[:-1]):
                for length in range(1, len(module_parts) + 1):
                    stem = "/".join(module_parts[:length])
                    pending_names |= {f"{stem}.py", f"{stem}/__init__.py"} - visited_names
    return dict(sorted(sources.items()))


def iter_imports(source: bytes, package: list[str]) -> Iterator[list[str]]:
    """Yield the absolute name of everything that `source` imports, split at its dots.

    Only the import statements are parsed, which is many times faster than `modulefinder`.
    """
    for statement in IMPORT_PATTERN.findall(source):
        with suppress(SyntaxError):  # a line of a docstring can start with "import"
            node = ast.parse(statement).body[0]
            prefix = []
            if isinstance(node, ast.ImportFrom):
                if node.level:
                    prefix = package[: len(package) + 1 - node.level]
                if node.module:
                    prefix += node.module.split(".")
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (prefix + alias.name.split(".") for alias in node.names)


def hash_source(source: bytes) -> int:
    """Return a checksum that ignores docstrings, comments and empty lines."""
    code = COMMENT_PATTERN.sub(b"", source)
    return zlib.crc32(b"\n".join(line for line in code.splitlines() if line.strip()))
