"""Pickling of Python calls and their results, shared by the Executor and the job's interpreter.

The job's interpreter may have no farm and any cloudpickle 3.1, so this package imports only the standard
library and cloudpickle's public names. Pickles refer to its `build_*` and `restore_*` functions by name, so
renaming one breaks calls between clients and nodes of different versions.
"""

from farm_pickling.pickler import Pickler, dumps
from farm_pickling.unpicklers import CallUnpickler, InitializerState, ResultUnpickler

__all__ = ["CallUnpickler", "InitializerState", "Pickler", "ResultUnpickler", "dumps"]
