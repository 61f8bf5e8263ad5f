"""The source code that an export of a non-Llama includes: the wrapper and all that it imports.

`transformers` loads remote code from one flat directory, so model/transformer.py becomes
microlm_model_transformer.py, and each import of a project module is rewritten to match.
"""

import ast
import tokenize
from importlib.util import resolve_name
from pathlib import Path

from .. import UserError

MODEL_TYPE = "microlm"
WEIGHT_PREFIX = "model."  # the wrapper's attribute for the model
WRAPPER_MODULE = "model.convert.modeling_microlm"
WRAPPER_FILE = "modeling_microlm.py"
MODULE_PREFIX = "microlm_"
PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]


def find_module_path(module_name: str) -> Path | None:
    """Return a project module's source file, or None for a library or any other name."""
    path = PROJECT_DIRECTORY.joinpath(*module_name.split("."))
    for candidate in (path / "__init__.py", path.with_name(f"{path.name}.py")):
        # The comparison keeps the class `Bigram` from matching bigram.py on macOS and Windows.
        if candidate.is_file() and candidate.name in [p.name for p in candidate.parent.iterdir()]:
            return candidate
    return None


def flatten_module_name(module_name: str) -> str:
    if module_name == WRAPPER_MODULE:
        return Path(WRAPPER_FILE).stem
    return MODULE_PREFIX + module_name.replace(".", "_")


def collect_model_code() -> dict[str, str]:
    """Return the source of each file to export, by filename."""
    sources = {}
    pending_modules = [WRAPPER_MODULE]
    while pending_modules:
        module_name = pending_modules.pop()
        filename = f"{flatten_module_name(module_name)}.py"
        if filename not in sources:
            sources[filename], imported_modules = rewrite_module(module_name)
            pending_modules += imported_modules
    return sources


def rewrite_module(module_name: str) -> tuple[str, list[str]]:
    """Return a module's source with flat imports, and the project modules that it imports."""
    path = find_module_path(module_name)
    assert path is not None
    with tokenize.open(path) as file:
        lines = file.read().split("\n")
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    tree = ast.parse("\n".join(lines))
    if module_name == "model":
        # Its __getattr__ imports `load` and `save`, and through them the rest of the package.
        for statement in tree.body[::-1]:
            if isinstance(statement, ast.FunctionDef) and statement.name == "__getattr__":
                del lines[statement.lineno - 1 : statement.end_lineno]
        tree = ast.parse("\n".join(lines))

    imported_modules = []
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        statements, project_modules = rewrite_import(node, package)
        if project_modules:
            imported_modules += project_modules
            end_line = node.end_lineno or node.lineno
            prefix = lines[node.lineno - 1].encode()[: node.col_offset].decode()
            suffix = lines[end_line - 1].encode()[node.end_col_offset :].decode()
            separator = "; " if prefix.strip() else f"\n{prefix}"
            lines[node.lineno - 1 : end_line] = [prefix + separator.join(statements) + suffix]
    return "\n".join(lines), imported_modules


def rewrite_import(node: ast.Import | ast.ImportFrom, package: str) -> tuple[list[str], list[str]]:
    """Return the statements that replace `node`, and the project modules that they import."""
    parent_module = None
    if isinstance(node, ast.ImportFrom):
        parent_module = resolve_name("." * node.level + (node.module or ""), package)
    statements, project_modules = [], []
    for alias in node.names:
        full_name = f"{parent_module}.{alias.name}" if parent_module else alias.name
        full_name = full_name.removeprefix("microlm.")  # the installed package's name
        owner_module = full_name.rpartition(".")[0]
        if find_module_path(full_name):
            bound_name = alias.asname or alias.name
            if "." in bound_name:
                raise UserError(
                    f"The model's code has `import {alias.name}`, which cannot be exported. "
                    f"Write `import {alias.name} as NAME`."
                )
            flat_name = flatten_module_name(full_name)
            # `transformers` finds a file only through an import of the form `from .file import`.
            statements.append(f"from .{flat_name} import __name__ as _module_name")
            statements.append(f"from . import {flat_name} as {bound_name}")
            project_modules.append(full_name)
        elif parent_module and owner_module and find_module_path(owner_module):
            flat_name = flatten_module_name(owner_module)
            statements.append(f"from .{flat_name} import {ast.unparse(alias)}")
            project_modules.append(owner_module)
        elif parent_module:
            statements.append(f"from {parent_module} import {ast.unparse(alias)}")
        else:
            statements.append(f"import {ast.unparse(alias)}")
    return statements, project_modules


def is_same_code(first_source: str, second_source: str) -> bool:
    """Compare two sources as syntax trees, so comments and formatting do not count."""
    return ast.dump(ast.parse(first_source)) == ast.dump(ast.parse(second_source))
