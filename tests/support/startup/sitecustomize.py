"""Python runs this in every interpreter that a test starts.

Importing torch and its companions makes a million objects that are never garbage. Searching them for cycles, during the
imports and again at exit, takes a quarter of a short command's time.
"""

import atexit
import gc

gc.set_threshold(20_000, 10, 100)
atexit.register(gc.freeze)
