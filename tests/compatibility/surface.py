"""Describes the public surface of the asyncrdzv that it finds. As a script, it prints JSON."""

import contextlib
import inspect
import io
import json
import re
from importlib.metadata import EntryPoint

import asyncrdzv
import asyncrdzv.torch

#: Users get these from a call, so their constructors are not public.
HANDED_OUT = {"Membership", "BlockingMembership", "LocalEtcd.members[0]"}
PROTOCOLS = {
    *("__enter__", "__exit__", "__aenter__", "__aexit__"),
    *("__iter__", "__next__", "__len__", "_repr_html_"),
}


def function(value):
    kind = "function"
    if inspect.iscoroutinefunction(value):
        kind = "coroutine"
    elif inspect.isasyncgenfunction(value):
        kind = "async generator"
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # It is inherited from C.
        parameters = []
    return {"kind": kind, "parameters": [parameter(each) for each in parameters]}


def parameter(value):
    default = None
    if value.default is not value.empty:
        plain = isinstance(value.default, int | float | str | tuple | None)
        default = repr(value.default) if plain else "a marker"
    return {"name": value.name, "kind": value.kind.name, "default": default}


def members(label, cls):
    names = {*asyncrdzv.__all__, *asyncrdzv.torch.__all__}
    for base in cls.__mro__[1:]:
        if base.__name__ in names or not base.__module__.startswith("asyncrdzv"):
            yield f"{label} is a {base.__name__}", {"kind": "base"}
    if label not in HANDED_OUT:
        yield label, function(cls)
    for name in dir(cls):
        if name in PROTOCOLS or not name.startswith("_"):
            value = getattr(cls, name)
            described = function(value) if callable(value) else {"kind": "attribute"}
            if name.startswith("__") and callable(value):
                described["parameters"] = []  # Only Python calls these.
            yield f"{label}.{name}", described


def python_names():
    for module in (asyncrdzv, asyncrdzv.torch):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__} has {name}", {"kind": "export"}
            yield from members(name, value) if inspect.isclass(value) else [(name, function(value))]
    with asyncrdzv.LocalEtcd() as etcd:
        yield from members("LocalEtcd.members[0]", type(etcd.members[0]))
    sampler = asyncrdzv.torch.ElasticSampler(range(4), 2)
    for name in dir(sampler):
        if not name.startswith("_") and not callable(getattr(sampler, name)):
            yield f"ElasticSampler.{name}", {"kind": "attribute"}


def command_line():
    # Installed scripts name this function, so it has to stay where it is.
    main = EntryPoint("asyncrdzv", "asyncrdzv._cli:main", "console_scripts").load()

    def help_of(*command):
        with contextlib.redirect_stdout(io.StringIO()) as page, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        return page.getvalue()

    commands = re.findall(r"^    (\w+)", help_of().partition("positional arguments:")[2], re.M)
    for command in ([], *([name] for name in commands)):
        label, usage = " ".join(["asyncrdzv", *command]), help_of(*command).partition("\n\n")[0]
        flag = r"\[?(--?[\w-]+)( [^\s|\])][^\s\])]*)?\]?"
        yield label, {"kind": " ".join(re.sub(flag, "", usage).split())}
        for name, value in re.findall(flag, usage):
            yield f"{label} {name}", {"kind": "option" if value else "switch"}


def surface():
    return dict([*python_names(), *command_line()])


if __name__ == "__main__":
    print(json.dumps(surface()))
