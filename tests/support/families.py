"""A tiny random checkpoint of every family, by name."""

import importlib
import pkgutil

from tests.support import family_entries

FAMILIES = {}
for _module in pkgutil.iter_modules(family_entries.__path__):
    FAMILIES |= importlib.import_module(f"{family_entries.__name__}.{_module.name}").ENTRIES
