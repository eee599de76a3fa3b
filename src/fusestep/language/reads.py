"""What a rule reads beside its arguments and fields, and its compiled form therefore holds.

A search starts at the traced methods and follows every path in their code, into helpers, modules,
closures, containers and objects. It leaves out the methods of installed packages, whose objects it
compares by their attributes. Each step repeats only the look-ups that the search has made.
"""

from __future__ import annotations

import builtins
import importlib.util
import inspect
import io
import logging
import operator
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial
from itertools import chain, product, zip_longest
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from fusestep.language.libraries import is_installed, is_library, module_of, objection
from fusestep.language.paths import Path, Root, paths_read, with_inner

UNKNOWN: Any = object()  # absent, or only known when the code runs

_TRACED = ("update", "lazy_by_default", "to_eval", "to_train", "matrix_view")
_OF_OPTIMIZERS = {*dir(torch.optim.Optimizer), "param_groups", "state", "defaults"}
_SCALARS = (str, bytes, Number, np.generic, Enum, range, torch.dtype, torch.device, type(None))
_OPAQUE = (torch.Tensor, io.IOBase, logging.Logger)
_ONLY_WRITE = ("append", "appendleft", "add", "extend")
_PROBES = ("getattr", "hasattr")
_READ_ANY_ATTRIBUTE = ("vars", "__dict__", "asdict", "astuple", "attrgetter", "globals", *_PROBES)
_NEVER_CALLED = ("__repr__", "__eq__", "__hash__", "__setattr__", "__init_subclass__")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_END = (UNKNOWN,)


@dataclass
class Reads:
    attributes: set[str] = field(default_factory=set)  # of the rule's class
    description: list[Any] = field(default_factory=list)  # while it is equal, so is the rule
    compiled: dict[Any, Any] = field(default_factory=dict)  # from the rule as described
    code: list[CodeType] = field(default_factory=list)  # the user's
    iterators: list[Iterator[Any]] = field(default_factory=list)
    has_tensors: bool = False
    is_suspect: bool = False  # it may do what `screening` refuses
    _getters: list[Callable[[], Any]] = field(default_factory=list)
    _collections: list[Iterable[Any]] = field(default_factory=list)
    _found: list[Any] = field(default_factory=lambda: [UNKNOWN])

    def are_unchanged(self) -> bool:
        """The quick test. Where it fails, a new search may still give the same description."""
        try:
            found = [*map(operator.call, self._getters)]
            if self._collections:
                found += chain.from_iterable(self._collections)
        except Exception:
            return False
        return len(found) == len(self._found) and (
            all(map(operator.is_, found, self._found)) or all(map(_is_same, found, self._found))
        )

    def __reduce__(self) -> Any:
        """A class that is pickled by value takes no globals and no programs along."""
        return Reads, (self.attributes,)


def reads_of(rule: type, own: Set[str]) -> Reads:
    """`own` are the attributes that the class keeps track of itself."""
    return _Search(rule, own).result()


def is_computed(defined: Any) -> bool:
    """Such an attribute of a class is the user's code, which only the rule may run."""
    if isinstance(defined, property | cached_property):
        defined = defined.fget if isinstance(defined, property) else defined.func
    function = inspect.unwrap(defined) if inspect.isroutine(defined) else None
    return isinstance(function, FunctionType) and not is_installed(function)


class _Index(NamedTuple):
    key: Any


_Links = tuple[str | _Index, ...]


class _Search:
    """A path that starts at a global or a cell leads to one value.

    Where a path ends, code may pass the value on. So every item of a container counts as read, and
    a path that starts at a local variable is tried on every such object.
    """

    def __init__(self, rule: type, own: Set[str]) -> None:
        self.rule, self.own, self.reads = rule, own, Reads(_found=[])
        self.items: list[Any] = []  # of the collections
        self.numbers = {id(rule): 0}  # in the order of their first use
        self.used: list[Any] = [rule]  # which also keeps their ids apart
        self.entered = 1  # of those
        self.owners: list[Any] = [rule]
        self.loose: dict[_Links, None] = {(name,): None for name in _TRACED}
        self.tried: set[tuple[int, _Links]] = set()
        self.probed: set[str] = set()
        self.opened: set[int] = set()
        self.reads_any_attribute = False

    def result(self) -> Reads:
        while self._enter_what_is_used() or self._try_loose_paths() or self._open_owners():
            pass
        self.reads._found += self.items
        return self.reads

    def _enter_what_is_used(self) -> bool:
        values, self.entered = self.used[self.entered :], len(self.used)
        for value in values:
            if type(value) is FunctionType:
                self._enter_function(value)
            else:
                _attempt(self._enter, value)  # the rule will meet that error too, if it goes there
        return bool(values)

    def _try_loose_paths(self) -> bool:
        fitting = [
            (owner, links)
            for owner, links in product(self.owners, self.loose)
            if (id(owner), links) not in self.tried and self._has(owner, links[0])
        ]
        for owner, links in fitting:
            self.tried.add((id(owner), links))
            self.reads.description.append((self.numbers[id(owner)], links))
            if owner is self.rule:
                self.reads.attributes.add(str(links[0]))
            self._use(self._follow(owner, links))
        return bool(fitting)

    def _open_owners(self) -> bool:
        closed = [x for x in self.owners if self.reads_any_attribute and id(x) not in self.opened]
        for owner in closed:
            self._use_every_attribute(owner)
        return bool(closed)

    def _watch(self, getter: Callable[..., Any], *args: Any) -> Any:
        look = partial(getter, *args)
        try:
            value = look()
        except Exception:
            value, look = UNKNOWN, partial(_attempt, look)
        self.reads._getters.append(look)
        self.reads._found.append(value)
        return value

    def _watch_members(self, collection: Iterable[Any]) -> list[Any]:
        members = list(collection)
        self.reads._collections += [collection, _END]
        self.items += [*members, *_END]
        return members

    def _use(self, value: Any) -> None:
        """Describes it, so that an equal value in another object compiles nothing."""
        if isinstance(value, _SCALARS):
            self.reads.description.append(_described(value))
        elif value is UNKNOWN:
            self.reads.description.append(None)
        else:
            if id(value) not in self.numbers:
                self.numbers[id(value)] = len(self.used)
                self.used.append(value)
            self.reads.description.append((type(value), self.numbers[id(value)]))

    def _use_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._use(value)
        self.reads.description.append(...)

    def _enter(self, value: Any) -> None:
        reads = self.reads
        reads.has_tensors |= isinstance(value, torch.Tensor | torch.nn.Module)
        reads.is_suspect |= value is id or value is type or bool(objection(value))
        if module_of(value) == "fusestep.language.symbolic":  # a stand-in that the rule has kept
            reads.description.append(id(value))
        elif isinstance(value, _OPAQUE):
            reads.description += [getattr(value, x, None) for x in ("shape", "dtype", "device")]
        elif isinstance(value, Iterator):
            reads.iterators.append(value)
        elif isinstance(value, property):
            self._use(value.fget)
        elif isinstance(value, partial | cached_property):
            self._use_all(getattr(value, x, None) for x in ("func", "args", "keywords"))
        elif isinstance(value, weakref.ref):
            self._use(value())
        elif isinstance(value, ContextVar):
            self._use(self._watch(value.get, UNKNOWN))
        elif isinstance(value, np.ndarray):
            self._use_all([value.shape, value.dtype.str, self._watch(value.tobytes)])
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            self._enter_routine(value)
        elif is_installed(value) if isinstance(value, type) else _is_library_module(value):
            reads.description.append(value)
            self.owners += [value] if isinstance(value, ModuleType) else []
        else:
            self._enter_object(value)

    def _enter_routine(self, routine: Any) -> None:
        """A method, or a function that is not written in Python."""
        function = getattr(routine, "__func__", None) or getattr(routine, "__wrapped__", None)
        owner = getattr(routine, "__self__", None)
        if owner is None or isinstance(owner, ModuleType):
            self.reads.description.append(routine)
            self._use(function)
        elif owner is self.rule or is_computed(function):
            self._use_all([function, owner])
        elif routine.__name__ not in _ONLY_WRITE and not objection(routine):
            self._use_all([routine.__name__, owner])
            self._use_every_attribute(owner)

    def _enter_object(self, value: Any) -> None:
        if isinstance(value, tuple | frozenset):
            self._use_all(value)
        elif isinstance(value, Mapping):
            self._use_all(self._watch_members(value) + self._watch_members(value.values()))
        elif isinstance(value, Sequence | Set | deque | weakref.WeakSet):
            self._use_all(self._watch_members(value))
        elif is_library(value) and isinstance(value, Hashable) and _has_equality(type(value)):
            self.reads.description.append(value)  # such as a date or a path
        kind = value if isinstance(value, type) else type(value)
        if kind.__module__ == "builtins" and not isinstance(value, ModuleType):
            return
        self.owners.append(value)
        if hasattr(value, "__dict__"):
            self._watch_members(vars(value))  # for an attribute that is still to come
        unused = _NEVER_CALLED if kind is value else _NEVER_CALLED + _CONSTRUCTORS
        for name, defined in _users_attributes(kind):
            is_implicit = (name[:2] == "__" and name not in unused) or name == "forward"
            if is_implicit and is_computed(defined):
                self._attribute(value, name)
        if hasattr(kind, "__getattr__") or (callable(value) and is_installed(value)):
            self._use_every_attribute(value)

    def _use_every_attribute(self, owner: Any) -> None:
        if id(owner) in self.opened:
            return
        self.opened.add(id(owner))
        is_namespace = isinstance(owner, type | ModuleType) and owner is not self.rule
        if isinstance(owner, _OPAQUE) or (is_namespace and is_installed(owner)):
            return
        if isinstance(owner, type):
            names = [name for x in owner.__mro__ if not is_library(x) for name in vars(x)]
        else:
            names = [*getattr(owner, "__dict__", ()), *dict(_users_attributes(type(owner)))]
        for name in names:
            if not (name.startswith("__") or (owner is self.rule and name in _OF_OPTIMIZERS)):
                self._use_all([name, self._attribute(owner, name)])

    def _enter_function(self, function: FunctionType) -> None:
        if is_library(function):
            self._enter_library_function(function)
            return
        self.reads.description.append(self._watch(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._use(self._watch(getattr, function, name))
        for code in with_inner(function.__code__):
            self.reads.code.append(code)
            for paths, instruction, _ in paths_read(code):
                for path, following in zip_longest(paths, paths[1:]):
                    if not (path.name == "type" and following and following.is_self):
                        self._use(self._value(path, function))
                self._note_reflection(paths, instruction.opname, function)

    def _enter_library_function(self, function: FunctionType) -> None:
        self.reads.description.append(function)
        self.reads.is_suspect |= bool(objection(function))
        module = module_of(function)
        if function is os.getenv:
            self._use(os.environ.get)
        elif not module.startswith("fusestep."):
            self._use(getattr(function, "__wrapped__", None))
        elif not module.startswith("fusestep.language."):  # a matrix function runs at every step
            for name in (x for code in with_inner(function.__code__) for x in code.co_names):
                self.loose[name,] = None
                if isinstance(helper := function.__globals__.get(name), FunctionType):
                    self._use(helper)

    def _note_reflection(self, paths: list[Path], operation: str, function: FunctionType) -> None:
        """Reads of attributes that the code does not spell as such."""
        self.reads_any_attribute |= operation == "MATCH_CLASS"
        for i, path in enumerate(paths):
            last = path.links[-1] if path.links else path.root == Root.GLOBAL and path.name
            named = [x.name for x in paths[i + 2 : i + 3] if type(x.name) is str and x.is_constant]
            is_probe = last in _PROBES and bool(named)
            if is_probe:
                self.probed.add(named[0])
                self.loose[named[0],] = None
            if last in _READ_ANY_ATTRIBUTE and not (is_probe and "CALL" in operation):
                self.reads_any_attribute = True
            if last == "globals":
                self._use(sys.modules.get(module_of(function)))

    def _value(self, path: Path, function: FunctionType) -> Any:
        value = self._root(path, function)
        links = []
        for link in path.links:
            key = link if isinstance(link, str) else self._value(link, function)
            if not isinstance(link, str):
                self._use(key)
                key = _Index(key if isinstance(key, (*_SCALARS, type)) else UNKNOWN)
            links.append(key)
        self.reads.is_suspect |= "__class__" in links and path.name not in ("self", "cls")
        return self._follow(value, tuple(links))

    def _root(self, path: Path, function: FunctionType) -> Any:
        name, scope, free = path.name, function.__globals__, function.__code__.co_freevars
        if path.root == Root.CONSTANT:
            return name if isinstance(name, _SCALARS) else UNKNOWN
        if path.root == Root.VARIABLE and name in free and name != "__class__":
            cell = (function.__closure__ or ())[free.index(name)]
            return self._watch(getattr, cell, "cell_contents")
        if path.root == Root.IMPORT and not is_installed(function):
            self.reads.is_suspect = True
            name = str(_attempt(importlib.util.resolve_name, name, scope.get("__package__")))
            self._use(self._watch(sys.modules.get, name.partition(".")[0]))
            return self._watch(sys.modules.get, name)
        if path.root != Root.GLOBAL:
            return UNKNOWN
        value = scope.get(name, vars(builtins).get(name, UNKNOWN))
        is_builtin = name not in scope and value is not UNKNOWN
        is_fixed = is_builtin or _is_library_module(value)
        return value if is_fixed else self._watch(scope.get, name, UNKNOWN)

    def _follow(self, value: Any, links: _Links) -> Any:
        for i, link in enumerate(links):
            if value is UNKNOWN:
                if isinstance(link, str) and link != "__class__":
                    self.loose[links[i:]] = None
                    break
            elif isinstance(link, str):
                value = self._attribute(value, link)
            elif link.key is UNKNOWN or isinstance(value, torch.Tensor):
                self._use(value)
                value = UNKNOWN
            elif isinstance(value, defaultdict):  # to which a look would add the key
                value = self._watch(value.get, link.key, UNKNOWN)
            else:
                value = self._watch(operator.getitem, value, link.key)
        return value

    def _has(self, owner: Any, name: Any) -> bool:
        if owner is self.rule and (name in _OF_OPTIMIZERS or name.startswith("__")):
            return False
        if name in self.probed or name in getattr(owner, "__dict__", ()):
            return True
        kind = owner if isinstance(owner, type) else type(owner)
        return any(name in vars(x) for x in kind.__mro__ if x.__module__ != "builtins")

    def _attribute(self, owner: Any, name: str) -> Any:
        if owner is self.rule:
            return UNKNOWN if name in self.own else self._class_attribute(owner, name)
        if isinstance(owner, type | ModuleType) and is_library(owner):
            return _attempt(getattr, owner, name)
        if isinstance(owner, type):
            return self._class_attribute(owner, name)
        defined = inspect.getattr_static(type(owner), name, None)
        if is_computed(defined):
            self._use_all([owner, self._class_attribute(type(owner), name)])
            return self._watch(getattr(owner, "__dict__", {}).get, name, UNKNOWN)
        if inspect.isroutine(defined) and callable(defined):  # bound anew at each look
            return _attempt(getattr, owner, name)
        return self._watch(getattr, owner, name, UNKNOWN)

    def _class_attribute(self, owner: type, name: str) -> Any:
        """With the ancestors' methods of that name, which `super()` reaches."""
        value = _attempt(getattr, owner, name)
        if isinstance(value, MethodType):
            self._watch(operator.attrgetter(f"{name}.__func__"), owner)
        else:
            self._watch(getattr, owner, name, UNKNOWN)
        if not (inspect.isroutine(value) or isinstance(value, property)):
            return value
        for ancestor in [x for x in owner.__mro__ if name in vars(x)][1:]:
            self._use(self._watch(vars(ancestor).get, name))
        self._use(value)
        return UNKNOWN


def _described(scalar: Any) -> tuple[type, Any]:
    """Through its text, -0.0 differs from 0.0 and NaN equals itself."""
    return type(scalar), repr(scalar) if isinstance(scalar, float | np.floating) else scalar


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (issubclass(type(new), _SCALARS) and _described(new) == _described(old))


def _users_attributes(kind: type) -> list[tuple[str, Any]]:
    return [item for x in kind.__mro__ if not is_installed(x) for item in vars(x).items()]


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and is_library(value)


def _has_equality(kind: Any) -> bool:
    return kind.__eq__ is not object.__eq__


def _attempt(getter: Callable[..., Any], *args: Any) -> Any:
    try:
        return getter(*args)
    except Exception:
        return UNKNOWN
