"""Which layers of a module read the same tensor, found by following the variables in the source of its methods.

Nothing is run, so this works on the meta device and has no side effects. vLLM reads the source too when it fuses the
layers of a model that it has no implementation of.
"""

import ast
import functools
import inspect
import tokenize
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from types import CodeType

from torch import nn

from mxquant._torch_private import CHILDREN

# What an expression may evaluate to. Each member is a module, an `_Items`, or another object that stands for one
# unknown value.
_Values = frozenset[Hashable]


def layers_by_input(parent: nn.Module, layers: Collection[nn.Module]) -> list[list[nn.Module]]:
    """For each tensor that `parent` passes to some of `layers`, those layers. Empty if there is no source to read."""
    readers: dict[Hashable, list[nn.Module]] = defaultdict(list)
    for method in _methods(parent):
        arguments = [node.arg for node in ast.walk(method.args) if isinstance(node, ast.arg)]
        variables = {name: frozenset([parent]) if name == "self" else _unknown() for name in arguments}
        _Walk(layers, readers, variables).visit(method)
    return list(readers.values())


def _methods(parent: nn.Module) -> Iterator[ast.FunctionDef]:
    """The methods, inherited ones included, that mention one of the module's children."""
    for cls in type(parent).__mro__:
        for name, member in vars(cls).items():
            code = getattr(inspect.unwrap(member), "__code__", None) if inspect.isfunction(member) else None
            if code and name != "__init__" and getattr(parent, CHILDREN).keys() & code.co_names:
                yield from _parse(code)


@functools.lru_cache(maxsize=256)
def _parse(code: CodeType) -> list[ast.FunctionDef]:
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (OSError, SyntaxError, tokenize.TokenError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name][:1]


def _unknown() -> _Values:
    return frozenset([object()])


@dataclass
class _Walk(ast.NodeVisitor):
    """One pass through a method, in the order in which it runs. Visiting an expression returns its `_Values`."""

    layers: Collection[nn.Module]
    readers: dict[Hashable, list[nn.Module]]  # collects the layers that read each value
    variables: dict[str, _Values]

    def generic_visit(self, node: ast.AST) -> _Values:
        super().generic_visit(node)
        return _unknown()

    def visit_Constant(self, node: ast.Constant) -> _Values:
        return frozenset()

    def visit_Name(self, node: ast.Name) -> _Values:
        if isinstance(node.ctx, ast.Store) or node.id not in self.variables:
            self.variables[node.id] = _unknown()
        return self.variables[node.id]

    def visit_Attribute(self, node: ast.Attribute) -> _Values:
        return frozenset(_member(value, node.attr) for value in self.visit(node.value))

    def visit_Subscript(self, node: ast.Subscript) -> _Values:
        if not isinstance(node.slice, ast.Constant):
            return self.generic_visit(node)
        return frozenset(_member(value, str(node.slice.value)) for value in self.visit(node.value))

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> _Values:
        return frozenset([_Items(map(self.visit, node.elts))])

    visit_List = visit_Tuple

    def visit_IfExp(self, node: ast.IfExp) -> _Values:
        return self.visit(node.body) | self.visit(node.orelse)

    def visit_Call(self, node: ast.Call) -> _Values:
        """A layer reads its first argument, in `layer(x)` as in `F.linear(x, layer.weight)` or `run(layer, x)`."""
        function, *arguments = map(self.visit, [node.func, *node.args, *(keyword.value for keyword in node.keywords)])
        parts = [(values, self._layers_in(values)) for values in (function, *arguments)]
        called, inputs = [found for _, found in parts if found], [values for values, found in parts[1:] if not found]
        if len(called) == 1 and inputs:
            for value in inputs[0]:
                self.readers[value] += called[0]
        if isinstance(node.func, ast.Attribute) and node.func.attr == "values":  # of a ModuleDict
            return self.visit(node.func.value)
        return _unknown()

    def _layers_in(self, values: _Values) -> list[nn.Module]:
        owners = [value[0] if type(value) is tuple and value[1] == "weight" else value for value in values]
        return [owner for owner in owners if isinstance(owner, nn.Module) and owner in self.layers]

    def visit_Assign(self, node: ast.Assign) -> None:
        values = self.visit(node.value)
        for target in node.targets:
            self._bind(target, values)

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> None:
        if node.value:
            self.visit(node.value)
        self._bind(node.target, _unknown())

    visit_AnnAssign = visit_AugAssign

    def _bind(self, target: ast.expr, values: _Values) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = values
        elif isinstance(target, ast.Tuple) and len(items := _items(values)) == len(target.elts):
            for element, item in zip(target.elts, items, strict=True):
                self._bind(element, item)
        else:
            self.visit(target)

    def visit_If(self, node: ast.If) -> None:
        """A variable that either branch assigns may then hold what either assigned."""
        before, assigned = self.variables, defaultdict[str, _Values](frozenset)
        for branch in node.body, node.orelse:
            self.variables = dict(before)
            for statement in branch:
                self.visit(statement)
            for name, values in self.variables.items() - before.items():
                assigned[name] |= values
        self.variables = before | assigned

    def visit_For(self, node: ast.For) -> None:
        self._loop(node, node.body)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> _Values:
        self._loop(node.generators[0], [node.elt])
        return _unknown()

    visit_GeneratorExp = visit_ListComp

    def _loop(self, loop: ast.For | ast.comprehension, body: Collection[ast.AST]) -> None:
        for item in _items(self.visit(loop.iter)) or [_unknown()]:
            self._bind(loop.target, item)
            for node in body:
                self.visit(node)


class _Items(tuple[_Values, ...]):
    """A tuple or a list that the source spells out."""


def _items(values: _Values) -> list[_Values]:
    """The elements of a sequence or of a container of modules. Empty if they are not known."""
    value = next(iter(values)) if len(values) == 1 else None
    if isinstance(value, nn.ModuleList | nn.ModuleDict):
        return [frozenset([child]) for child in value.children()]
    return list(value) if isinstance(value, _Items) else []


def _member(value: Hashable, key: str) -> Hashable:
    """A module's child; or else a pair that stands for this attribute or item of the value."""
    child = getattr(value, CHILDREN).get(key) if isinstance(value, nn.Module) else None
    return (value, key) if child is None else child
