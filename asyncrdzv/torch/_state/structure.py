"""The objects of a state and the parts of each, by reference."""

import functools
from itertools import chain
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from asyncrdzv.torch._compat import module_tables, unsaved_buffers
from asyncrdzv.torch._data.sampler import ElasticSampler, epoch_end_of
from asyncrdzv.torch._state import details
from asyncrdzv.torch._state.details import Values, has_state, ids_of, parts_of
from asyncrdzv.torch._state.loader import loads_plainly


class Structure:
    """Undoes a state's growth, and spares later commits the walks through its modules.

    It means something only in the process that made it.
    """

    def __init__(self, values: Values) -> None:
        self.objects = {name: value for name, value in values.items() if has_state(value)}
        self._modules = dict(details.named_modules(values))
        self._parameters = details.named_parameters(values)
        self._first_names = {id(each): name for name, each in reversed(self._parameters.items())}
        self._tables = [
            (module, type(module), [dict(table) for table in module_tables(module)])
            for module in self._modules.values()
        ]
        self._groups = [
            (optimizer, [list(group["params"]) for group in optimizer.param_groups])
            for _, optimizer in parts_of(values, Optimizer)
        ]
        self._identity = self._identify(values)

    def updated(self, values: Values) -> "Structure":
        """That of `values`, which is this one if no part has come, gone or been replaced."""
        return self if self._identify(values) == self._identity else Structure(values)

    @functools.cached_property
    def plain_modules(self) -> set[str]:
        """The names of those that only torch's own code saves."""
        return {n for n, x in self.objects.items() if isinstance(x, Module) and loads_plainly(x)}

    def describe(self, whole_state: Values) -> dict[str, Any]:
        """Modes, frozen and tied parameters, ended epochs, and what each optimizer is and holds."""
        first_names = self._first_names
        return {
            "training": {name: module.training for name, module in self._modules.items()},
            "requires_grad": {name: each.requires_grad for name, each in self._parameters.items()},
            "ended": [
                name
                for name, sampler in parts_of(self.objects, ElasticSampler)
                if (end := epoch_end_of(sampler))
                and end.work_is_done(lambda: details.fingerprint(whole_state))
            ],
            "ties": {
                name: first_names[id(each)]
                for name, each in self._parameters.items()
                if first_names[id(each)] != name
            },
            "optimizers": {
                name: {
                    "class": type(optimizer).__name__,
                    "groups": [
                        [first_names.get(id(each)) for each in group["params"]]
                        for group in optimizer.param_groups
                    ],
                }
                for name, optimizer in self.objects.items()
                if isinstance(optimizer, Optimizer)
            },
        }

    def restore(self) -> None:
        for module, kind, saved_tables in self._tables:
            module.__class__ = kind  # A parametrization changes it.
            # Buffers that are not saved are caches, which the module keeps up by itself.
            unsaved = unsaved_buffers(module)
            for table, saved in zip(module_tables(module), saved_tables, strict=True):
                caches = {name: table[name] for name in unsaved if name in table}
                table.clear()
                table.update(saved | caches)
        for optimizer, groups in self._groups:
            if ids_of(groups) != ids_of([group["params"] for group in optimizer.param_groups]):
                optimizer.param_groups[:] = [
                    optimizer.defaults | {"params": list(group)} for group in groups
                ]

    def _identify(self, values: Values) -> list[Any]:
        """The names and ids of all parts. This object holds each, so no id can be used again."""
        roots = chain(
            ((name, value) for name, value in values.items() if has_state(value)),
            parts_of(values, Module),
            parts_of(values, Optimizer),
            details.loose_parameters(values).items(),
        )
        tables = [*chain.from_iterable(map(module_tables, self._modules.values()))]
        return [
            [(name, id(each)) for name, each in roots],
            [*map(type, self._modules.values())],
            [*map(len, tables)],
            [(key, id(part)) for table in tables for key, part in table.items()],
            [ids_of([group["params"] for group in each.param_groups]) for each, _ in self._groups],
        ]
