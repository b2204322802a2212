"""Launchers for a checkout. They run this folder's `lockstep`, whether or not another is installed."""

import importlib
import sys

# The folder is on the path only for this import, or `evaluate.py` would hide the library of that name.
sys.path.insert(0, __path__[0])
importlib.import_module("lockstep")
sys.path.append(sys.path.pop(0))

importlib.import_module("lockstep.distributed.signals").listen()  # before the slow imports
