"""Follows tensors through the source of a module's methods, and runs none of it.

Modules, numbers and containers are the real ones, so loops over layers unroll. Both sides of every
branch are followed, and what is not understood passes on all that it was given.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import operator
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, repeat
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fusestep.recipes.flows import UNKNOWN, Flow, Routine, either, flow_of

Scope = ChainMap[str, Any]
_Reading = tuple[ast.AST, nn.Module | None]  # a function, and its `self`

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_LISTS = (list, tuple, range, dict, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_ANY = "**"  # the keyword of a value that may be any argument
_MOST_TURNS, _MOST_READINGS = 1024, 32
_VIEWS: dict[str, Any] = {  # the methods that list members, and what has them
    **dict.fromkeys(["items", "keys", "values"], (dict, nn.ModuleDict)),
    **dict.fromkeys(["children", "named_children"], nn.Module),
}
_GROWS = re.compile(r"^(append|extend|insert|update)$|add_$")
_PRODUCT = re.compile(r"linear|matmul|mm$|einsum|conv|dot$|attention|^apply$")
# What these give is no input that a later layer could learn from.
_ENDS_FLOW = re.compile(
    r"^(shape|size|dim|ndim|numel|dtype|device|item|arg(max|min|sort)|sample|multinomial)$"
    r"|^new_|_like$|loss$|entropy$"
)


class Listener(Protocol):
    """Says what layers make of the tensors that they are given."""

    def call(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any: ...
    def call_any(
        self, modules: list[nn.Module], args: list[Any], kwargs: dict[str, Any]
    ) -> Any: ...
    def product(self, operands: Flow) -> Flow: ...
    def sum(self, terms: Flow) -> Flow: ...


@dataclass(eq=False)
class _Local(Routine):
    """A function that is defined inside another."""

    node: ast.FunctionDef | ast.Lambda
    scope: Scope


@functools.lru_cache(1024)
def _definition(code: CodeType, file: str) -> ast.FunctionDef | None:
    """`file` is for the cache, since equal code may come from several."""
    try:
        source = inspect.getsource(code)
        tree = ast.parse("if True:\n" * source[0].isspace() + source)
    except (OSError, SyntaxError, IndexError):
        return None
    found = next((x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)), None)
    return found if found and found.name == code.co_name else None


class Reader:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lookups = 0  # by a computed index or name
        self._open: list[_Reading] = []
        self._readings: Counter[_Reading] = Counter()
        self._assigned: dict[tuple[nn.Module, str], Any] = {}

    def read(self, function: Any, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        """What it returns. Without its source, that is all that it was given."""
        function = inspect.unwrap(function)
        if isinstance(function, FunctionType):
            code, cells = function.__code__, {}
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # it is empty
                    cells[name] = cell.cell_contents
            if node := _definition(code, code.co_filename):
                scope = ChainMap(cells, function.__globals__, vars(builtins))
                return self._enter(node, scope, args, kwargs)
        return flow_of(args, kwargs).data

    def _enter(
        self,
        node: ast.FunctionDef | ast.Lambda,
        outer: Scope,
        args: list[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        owner = args[0] if args else None
        caller = self._open[-1][1] if self._open else None
        self._readings[key := (node, owner if isinstance(owner, nn.Module) else caller)] += 1
        if self._readings[key] > _MOST_READINGS or key in self._open:
            return flow_of(args, kwargs).data
        scope = outer.new_child(_bound(node.args, args, kwargs) | {"return": None})
        self._open.append(key)
        self._run([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body, scope)
        self._open.pop()
        return scope["return"]

    def _run(self, statements: Iterable[ast.stmt], scope: Scope) -> bool:
        """Whether the function goes on after them."""
        for node in statements:
            match node:
                case ast.Return(value):
                    result = value and self._value(value, scope)
                    scope["return"] = either(scope["return"], result)
                    return False
                case ast.Raise():
                    return False
                case ast.Break() | ast.Continue():
                    break
                case ast.Assign(targets, value):
                    result = self._value(value, scope)
                    for target in targets:
                        self._assign(target, result, scope)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value, scope), scope)
                case ast.AugAssign(target, sign, value):
                    self._assign(target, self._value(ast.BinOp(target, sign, value), scope), scope)
                case ast.Expr(value):
                    self._value(value, scope)
                case ast.FunctionDef(name):
                    scope[name] = _Local(node, scope)
                case ast.For(target, over, body):
                    for item in self._turns(self._value(over, scope), scope):
                        self._assign(target, item, scope)
                        self._run(body, scope)
                case ast.While(test, body):
                    names = (x.id for x in ast.walk(test) if isinstance(x, ast.Name))
                    scope.update({x: UNKNOWN for x in names if isinstance(scope.get(x), int)})
                    self._run(body, scope)
                case ast.If(test, body, otherwise):
                    self._value(test, scope)
                    if not self._branch([body, otherwise], scope):
                        return False
                case ast.Match(_, cases):
                    self._branch([x.body for x in cases], scope)
                case ast.With(body=body) | ast.Try(body=body):
                    if not self._run([*body, *getattr(node, "orelse", ())], scope):
                        return False
        return True

    def _branch(self, branches: Iterable[list[ast.stmt]], scope: Scope) -> bool:
        own, ends = scope.maps[0], []
        before = dict(own)
        for branch in branches:
            goes_on = self._run(branch, scope)
            ends += [dict(own)] * goes_on
            result = own["return"]
            own.clear()
            own.update(before | {"return": result})
        own.update(functools.reduce(either, ends, {}) | {"return": own["return"]})
        return bool(ends)

    def _turns(self, over: Any, scope: Scope) -> Iterator[Any]:
        """A loop over time takes one turn, since a prediction that is fed back is an output."""
        lists = {name: x for name, x in scope.maps[0].items() if isinstance(x, list)}
        is_whole = isinstance(over, _LISTS) and len(over) > 0
        for item in islice(over, _MOST_TURNS) if is_whole else [flow_of(over)]:
            lookups = self._lookups
            yield item
            if isinstance(over, range) and lookups == self._lookups:
                is_whole = False
                break
        if not is_whole:  # so the lists that it has grown have no known length
            scope.update({x: flow_of(scope[x]) for x, old in lists.items() if scope[x] is not old})

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Starred(inner):
                self._assign(inner, flow_of(value), scope)
            case ast.Tuple(members) | ast.List(members):
                fits = isinstance(value, tuple | list) and len(value) == len(members)
                for member, x in zip(members, value if fits else repeat(flow_of(value))):  # noqa: B905
                    self._assign(member, x, scope)
            case ast.Attribute(inner, name):
                if isinstance(owner := self._value(inner, scope), nn.Module):
                    self._assigned[owner, name] = value
                else:
                    self._assign(inner, _with_item(owner, name, value), scope)
            case ast.Subscript(inner, index):
                owner, key = self._value(inner, scope), self._value(index, scope)
                self._assign(inner, _with_item(owner, key, value), scope)

    def _value(self, node: ast.AST, scope: Scope) -> Any:
        match node:
            case ast.Name(name):
                return scope.get(name, UNKNOWN)
            case ast.Attribute(inner, name):
                return self._attribute(self._value(inner, scope), name)
            case ast.Call():
                return self._call_at(node, scope)
            case ast.Constant(value):
                return value
            case ast.Tuple(members) | ast.List(members):
                return self._values(members, scope)
            case ast.Dict(keys, members):
                names = (x.value if isinstance(x, ast.Constant) else x for x in keys)
                return {x: self._value(y, scope) for x, y in zip(names, members, strict=True)}
            case ast.Subscript(inner, index):
                owner, key = self._value(inner, scope), self._value(index, scope)
                is_computed = any(isinstance(x, ast.Name) for x in ast.walk(index))
                self._lookups += is_computed and isinstance(owner, _LISTS)
                return _item(owner, key)
            case ast.Slice(lower, upper, step):
                return slice(*(x and self._value(x, scope) for x in (lower, upper, step)))
            case ast.BinOp(left, sign, right):
                return self._operation(type(sign), *self._values([left, right], scope))
            case ast.UnaryOp(ast.USub(), inner):
                return self._operation(ast.Sub, 0, self._value(inner, scope))
            case ast.JoinedStr(pieces):
                texts = self._values(pieces, scope)
                is_known = all(isinstance(x, str | int) for x in texts)
                return "".join(map(str, texts)) if is_known else UNKNOWN
            case ast.FormattedValue(inner, format_spec=None):
                return self._value(inner, scope)
            case ast.IfExp(_, first, second):
                return either(self._value(first, scope), self._value(second, scope))
            case ast.NamedExpr(target, inner):
                self._assign(target, value := self._value(inner, scope), scope)
                return value
            case ast.ListComp(element, loops) | ast.GeneratorExp(element, loops):
                return self._comprehension(element, loops, scope)
            case ast.DictComp(_, element, loops):
                return flow_of(self._comprehension(element, loops, scope))
            case ast.Lambda():
                return _Local(node, scope)
        flow = flow_of(*(self._value(x, scope) for x in ast.iter_child_nodes(node)))
        return UNKNOWN if isinstance(node, ast.Compare) else flow

    def _values(self, nodes: Iterable[ast.expr], scope: Scope) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            value = self._value(node.value if isinstance(node, ast.Starred) else node, scope)
            is_spread = isinstance(node, ast.Starred) and isinstance(value, list | tuple)
            values += value if is_spread else [value]
        return values

    def _comprehension(
        self, element: ast.expr, loops: list[ast.comprehension], outer: Scope
    ) -> Any:
        """Is read as the loops that it stands for."""
        body: ast.stmt = ast.Expr(ast.Call(ast.Attribute(ast.Name("[]"), "append"), [element], []))
        for loop in reversed(loops):
            body = ast.For(loop.target, loop.iter, [body], [])
        self._run([body], scope := outer.new_child({"[]": []}))
        return scope["[]"]

    def _operation(self, sign: type, left: Any, right: Any) -> Any:
        if isinstance(left, int | str) and isinstance(right, int | str):
            with contextlib.suppress(ArithmeticError, KeyError, TypeError):
                return _ARITHMETIC[sign](left, right)
        if sign is ast.Add and list in (type(left), type(right)):
            return [x for side in (left, right) for x in (side if type(side) is list else [side])]
        both = flow_of(left, right)
        if sign is ast.MatMult:
            return self._listener.product(both)
        return self._listener.sum(both) if sign is ast.Add else both

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, dict) and name in owner:  # a field of a record
            return owner[name]
        if isinstance(owner, Flow | Tensor | list | tuple | dict):
            flow = UNKNOWN if _ENDS_FLOW.search(name) else flow_of(owner)
            return flow_of(flow.data, [self._attribute(x, name) for x in flow.modules])
        if isinstance(owner, ModuleType):
            return vars(owner).get(name, UNKNOWN)
        if isinstance(owner, nn.Module) and name == "__call__":
            return owner
        if isinstance(owner, nn.Module) and (owner, name) in self._assigned:
            return either(dict(owner.named_children()).get(name), self._assigned[owner, name])
        if isinstance(owner, nn.Module) and is_parametrized(owner, name):
            return flow_of(*owner.get_submodule(f"parametrizations.{name}").parameters())
        found = inspect.getattr_static(type(owner), name, None)
        if isinstance(found, property | functools.cached_property):
            is_read = isinstance(owner, nn.Module) and not _ENDS_FLOW.search(name)
            getter = found.fget if isinstance(found, property) else found.func
            return self.read(getter, [owner], {}) if is_read else UNKNOWN
        try:
            return getattr(owner, name)
        except Exception:  # a `__getattr__` may raise anything
            return UNKNOWN

    def _call_at(self, node: ast.Call, scope: Scope) -> Any:
        args = self._values(node.args, scope)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._value(keyword.value, scope)
            is_spread = keyword.arg is None and isinstance(value, dict)
            kwargs |= value if is_spread else {keyword.arg or _ANY: value}
        match node.func:
            case ast.Attribute(inner, name):
                owner = self._value(inner, scope)
                if isinstance(owner, _VIEWS.get(name, ())):
                    return list(getattr(owner, name)())
                if _GROWS.search(name) and isinstance(owner, list | dict | Flow):
                    grown: Any = flow_of(owner, args, kwargs)
                    if name == "append" and isinstance(owner, list):
                        grown = [*owner, *args]
                    self._assign(inner, grown, scope)
                    return grown
                callee = self._attribute(owner, name)
            case other:
                callee, name = self._value(other, scope), getattr(other, "id", "")
        if callee is super:
            kind, owner = args if len(args) == 2 else (scope.get("__class__"), self._open[-1][1])
            is_known = isinstance(kind, type) and isinstance(owner, kind)
            return super(kind, owner) if is_known else UNKNOWN
        if callee is getattr and len(args) > 1 and isinstance(args[1], str):
            self._lookups += 1
            return self._attribute(args[0], args[1])
        if (result := _built_in(callee, args)) is not None:
            return result
        return self._call(callee, args, kwargs, name)

    def _call(self, callee: Any, args: list[Any], kwargs: dict[str, Any], name: str = "") -> Any:
        if isinstance(callee, nn.Module):
            return self._listener.call(callee, args, kwargs)
        if isinstance(callee, _Local):
            return self._enter(callee.node, callee.scope, args, kwargs)
        function, own = _unbound(callee)
        callers = {module for _, module in self._open}
        is_method = any(isinstance(x, nn.Module) for x in own)
        # As what a decorator wraps, or an attention processor of diffusers.
        is_helper = any(isinstance(x, nn.Module) and x in callers for x in args[:1])
        if is_method and getattr(nn.Module, name, None) is function:  # such as `to`
            return own[0]
        if isinstance(function, FunctionType) and (is_method or is_helper):
            return self.read(function, [*own, *args], kwargs)
        if isinstance(callee, Flow) and callee.callables:
            others = (x for x in callee.callables if not isinstance(x, nn.Module))
            result = self._listener.call_any(callee.modules, args, kwargs)
            return functools.reduce(either, (self._call(x, args, kwargs) for x in others), result)
        if isinstance(callee, type) and kwargs and not args:
            return kwargs
        if _ENDS_FLOW.search(name):
            return UNKNOWN
        given = flow_of(callee, args, kwargs)
        if _PRODUCT.search(name):
            return self._listener.product(given.data)
        if not any(isinstance(x, Flow) and not x.callables for x in (*args, *kwargs.values())):
            return given
        # A function that gets layers and tensors, as `checkpoint` does, runs the one on the other.
        result = self._listener.sum(given.data) if "add" in name else given.data
        for layer in (x for x in given.callables if x not in callers):
            result = flow_of(self._call(layer, [result], {_ANY: result}))
        return result


def _unbound(callee: Any) -> tuple[Any, list[Any]]:
    """The function that a call comes to, and what it gets before the call's arguments."""
    if isinstance(callee, MethodType):
        return callee.__func__, [callee.__self__]
    call = inspect.getattr_static(type(callee), "__call__", None)
    return (call, [callee]) if isinstance(call, FunctionType) else (callee, [])


def _bound(names: ast.arguments, args: list[Any], kwargs: Mapping[Any, Any]) -> dict[str, Any]:
    by_position = [x.arg for x in (*names.posonlyargs, *names.args)]
    every = [*by_position, *(x.arg for x in names.kwonlyargs)]
    bound = {x: kwargs.get(x, flow_of(kwargs.get(_ANY))) for x in every}
    bound |= zip(by_position, args, strict=False)
    if names.vararg:
        bound[names.vararg.arg] = args[len(by_position) :]
    if names.kwarg:
        bound[names.kwarg.arg] = {key: x for key, x in kwargs.items() if key not in every}
    return bound


def _item(owner: Any, index: Any) -> Any:
    if isinstance(owner, _LISTS) and isinstance(index, int | str | slice):
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if isinstance(index, slice) and isinstance(owner, nn.Sequential | nn.ModuleList):
                return nn.Sequential(*list(owner)[index])  # and none of a subclass's own
            return owner[index]  # type: ignore[index]
    return flow_of(list(owner.children()) if isinstance(owner, nn.Module) else owner)


def _with_item(owner: Any, index: Any, value: Any) -> Any:
    """A copy, since the owner may be the model's own."""
    if isinstance(owner, dict) and isinstance(index, int | str):
        return {**owner, index: value}
    if isinstance(owner, list) and isinstance(index, int) and -len(owner) <= index < len(owner):
        return [value if i == index % len(owner) else x for i, x in enumerate(owner)]
    return flow_of(owner, value)


def _built_in(function: Any, args: list[Any]) -> Any:
    """The result of one that loops are written with, if its arguments are known."""
    if function is zip and any(isinstance(x, _LISTS) and len(x) for x in args):
        lists = [x if isinstance(x, _LISTS) and len(x) else repeat(flow_of(x)) for x in args]
        return list(zip(*lists, strict=False))
    is_known = args and all(isinstance(x, (int, *_LISTS)) for x in args)
    if is_known and any(function is x for x in (len, range, str, enumerate, reversed, list, tuple)):
        with contextlib.suppress(TypeError, ValueError):
            result = function(*args)
            return result if isinstance(result, int | str | range) else list(result)
    return None
