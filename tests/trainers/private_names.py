"""Holds each adapter's list of private names to its source, and to the installed frameworks."""

import ast
import inspect
import pkgutil
import re
import sys

import pytest

import asyncrdzv.lightning
import asyncrdzv.transformers
from tests.support import ROOT

PRIVATE = re.compile(r"_[a-zA-Z]\w*[a-zA-Z0-9]")


def used_by(adapter, listed):
    """The private names in the adapter's code, but for those that only it defines."""
    files = list((ROOT / "asyncrdzv" / adapter).glob("*.py"))
    own, used = {path.stem for path in files}, set()
    for path in (path for path in files if path.stem != "_compat"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    own.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    own.add(name)
                case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(str(name)):
                    used.add(name)
                case ast.keyword(arg=str(name)):
                    used.add(name)
    # What the adapter defines in a subclass of the framework's may override a private name.
    overrides = {
        name
        for module_name, module in sys.modules.items()
        if module_name.startswith(f"asyncrdzv.{adapter}.")
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module_name
        for name in own & set(vars(kind))
        if any(hasattr(base, name) for base in kind.__bases__)
    }
    used.discard("_find_unused")  # A part of a strategy's name
    return set(filter(PRIVATE.fullmatch, (used - own) | overrides | (own & listed)))


def check_lists():
    for adapter, prefix in ("transformers", ""), ("lightning", "lightning.pytorch."):
        table = getattr(asyncrdzv, adapter)._compat.PRIVATE_NAMES
        listed = set()
        for path, names in table.items():
            owner = pkgutil.resolve_name(prefix + path)
            parts = owner.__mro__[:-1] if isinstance(owner, type) else [owner]
            source = "".join(
                inspect.getsource(sys.modules[inspect.getmodule(p).__name__]) for p in parts
            )
            assert [name for name in names if not re.search(rf"\b{name}\b", source)] == [], path
            listed |= {*names, *filter(PRIVATE.fullmatch, path.split("."))}
        used = used_by(adapter, listed)
        assert used == listed, (adapter, used - listed, listed - used)


def check_versions():
    for package, adapter, old, new in (
        ("transformers", "transformers", "5.24.9", "5.99.0.dev0"),
        ("accelerate", "transformers", "0.34.2", "2.0.0"),
        ("lightning", "lightning", "2.5.6", "2.10.0rc1"),
    ):
        module, real = sys.modules[package], sys.modules[package].__version__

        def import_with(version, module=module, adapter=adapter):
            module.__version__ = version
            for name in f"asyncrdzv.{adapter}", f"asyncrdzv.{adapter}._compat":
                sys.modules.pop(name, None)
            __import__(f"asyncrdzv.{adapter}")

        with pytest.raises(ImportError, match=f"this is {old}; upgrade {package}"):
            import_with(old)
        with pytest.warns(UserWarning, match=f"supports {package} .* {new}; .* untested"):
            import_with(new)
        import_with(real)
