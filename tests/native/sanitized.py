"""A pytest plugin, which puts another build of the extension in place of the installed one."""

import importlib.util
import os
import sys

import tokenmill.native

NAME = "tokenmill.native._native"

assert NAME not in sys.modules, "the installed extension is already loaded"
spec = importlib.util.spec_from_file_location(NAME, os.environ["TOKENMILL_TEST_EXTENSION"])
sys.modules[NAME] = tokenmill.native._native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
