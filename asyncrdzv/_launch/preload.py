"""Makes, in a standby, the imports that its worker would need before it can join."""

import importlib
import sys

import cloudpickle  # noqa: F401

import asyncrdzv._rendezvous  # noqa: F401

if "torch" in sys.modules:  # The standby has imported it, if it is installed.
    importlib.import_module("asyncrdzv.torch")
