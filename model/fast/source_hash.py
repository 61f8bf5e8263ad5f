"""Whether the running code is the code that the fast paths were written for.

A hash covers a function's syntax tree and, recursively, the current value of every global that it
references: functions, classes and constants. So it detects both a source edit and a monkey patch.
It ignores what cannot change the logits: comments, docstrings, annotations and weight initializers.
"""

import ast
import hashlib
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ..factory import NoInitWeights
from .torch_patches import are_layers_patched, is_tensor_patched, is_user_code

# Once the fast paths match a change, regenerate these with: python -m model.fast.update_hashes
EXPECTED_HASHES = {
    "attend": "a0ae433c5ce5567e",
    "Transformer": "34acd856bba49dcb",
    "Bigram": "19e9aa17ff14590c",
    "generate": "bcb82829a6c8a3f8",
    "KVCache": "fa664bc62dd2d00c",
}
IGNORED_AST_FIELDS = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
# Module attributes that are compared separately, and those that cannot change the logits.
CONTAINER_ATTRIBUTES = {"_modules", "_parameters", "_buffers"}
MODE_ATTRIBUTES = {"training", "recomputed_blocks", "_is_torch_compile"}
WEIGHT_INITIALIZER = re.compile(r"nn\.init\.\w+\([\w.\[\]-]+\.weight[,)]")


def is_unmodified(*objects: Any) -> bool:
    """Whether these functions, classes and models are all unmodified.

    A model must also equal a newly built one: no hooks, replaced layers or changed attributes.
    """
    if is_tensor_patched():
        return False
    for item in objects:
        definition = type(item) if isinstance(item, nn.Module) else item
        if hash_source(definition) not in EXPECTED_HASHES.values():
            return False
        if inspect.isclass(definition) and are_layers_patched():
            return False
        if isinstance(item, nn.Module) and not matches_fresh_model(item):
            return False
    return True


def matches_fresh_model(model: Any) -> bool:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    with NoInitWeights():
        fresh_model = type(model)(model.config)
    if get_structure(model) != get_structure(fresh_model):
        return False
    buffer_pairs = zip(model.buffers(), fresh_model.buffers(), strict=True)
    return all(buffer.cpu().equal(expected.to(buffer.dtype)) for buffer, expected in buffer_pairs)


def get_structure(model: nn.Module) -> list[Any]:
    """Return everything about `model` except its tensors' values and its mode."""
    structure: list[Any] = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        structure.append((name, type(tensor), tensor.shape))
    for name, module in model.named_modules(remove_duplicate=False):
        keys = vars(module).keys() - CONTAINER_ATTRIBUTES - MODE_ATTRIBUTES
        structure.append((name, type(module), {key: vars(module)[key] for key in keys}))
    return structure


def hash_source(definition: Any) -> str:
    """Return a hash that is the same in every version of Python and torch."""
    return hashlib.sha256(" ".join(serialize_object(definition, set())).encode()).hexdigest()[:16]


def serialize_object(value: Any, visited: set[Any]) -> Iterator[str]:
    """User code is serialized in full, and a library's function or class by its name."""
    if not callable(value):
        yield value.__name__ if isinstance(value, ModuleType) else repr(value)
    elif is_user_code(value) and value not in visited:
        visited.add(value)
        if inspect.isfunction(value):
            yield repr((value.__defaults__, value.__kwdefaults__))
            yield from serialize_ast(get_function_ast(value), value.__globals__, visited)
        else:
            for name, member in vars(value).items():
                if not name.startswith("__") or name in ("__init__", "__call__"):
                    yield name
                    yield from serialize_object(getattr(member, "fget", member), visited)
            for base in value.__bases__:
                yield from serialize_object(base, visited)
    elif hasattr(value, "__wrapped__"):  # a library's decorator
        yield from serialize_object(value.__wrapped__, visited)
    else:
        yield getattr(value, "__name__", type(value).__name__)


def serialize_ast(node: Any, namespace: dict[str, Any], visited: set[Any]) -> Iterator[str]:
    """Serialize a syntax tree, and the current value in `namespace` of each global in it."""
    if isinstance(node, list):
        for item in node:
            yield from serialize_ast(item, namespace, visited)
    elif not isinstance(node, ast.AST):
        yield repr(node)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # a docstring
        yield f"({type(node).__name__}"
        for field, value in ast.iter_fields(node):
            if field not in IGNORED_AST_FIELDS and value is not None and value != []:
                yield field
                yield from serialize_ast(value, namespace, visited)
        if (referenced := resolve_global(node, namespace)) is not None:
            yield from serialize_object(referenced, visited)
        yield ")"


def resolve_global(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """Return the value of a global such as `attend` or `F.silu`, or None for any other node."""
    if isinstance(node, ast.Attribute):
        owner = resolve_global(node.value, namespace)
        return getattr(owner, node.attr, None) if isinstance(owner, ModuleType) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


@lru_cache(maxsize=256)
def get_function_ast(function: FunctionType) -> ast.AST | None:
    """Return None if the function's file is missing or has changed since it was imported."""
    try:
        source = Path(function.__code__.co_filename).read_bytes()
        return parse_functions(source).get(function.__code__)
    except (OSError, SyntaxError, ValueError):
        return None


@lru_cache(maxsize=16)
def parse_functions(source: bytes) -> dict[CodeType, ast.AST | None]:
    """Map the code object of each function in `source` to its syntax tree."""
    tree = ast.parse(source)
    code_objects = [compile(tree, "", "exec", dont_inherit=True)]
    for outer_code in code_objects:
        code_objects += filter(inspect.iscode, outer_code.co_consts)
    nodes_by_first_line = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            if node.name == "__init__":
                RemoveWeightInitializers().visit(node)
            first_node = node.decorator_list[0] if node.decorator_list else node
            nodes_by_first_line[first_node.lineno] = node
    return {code: nodes_by_first_line.get(code.co_firstlineno) for code in code_objects}


class RemoveWeightInitializers(ast.NodeTransformer):
    """Removes statements like `nn.init.zeros_(layer.weight)`, whose result loading overwrites."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if WEIGHT_INITIALIZER.match(ast.unparse(node)) else node
