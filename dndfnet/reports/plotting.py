"""Matplotlib's names. The reports import them only from here.

Importing matplotlib fails if MPLBACKEND names a backend that is not installed, as it does in a
command that a notebook starts. Our figures go straight to files and need no backend.
"""

import os
import sys
from contextlib import suppress

_backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
try:
    import matplotlib
    from matplotlib import style, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler
    from matplotlib.transforms import Bbox
finally:
    if _backend:
        os.environ["MPLBACKEND"] = _backend

if _backend:
    with suppress(ValueError):  # the caller's own plots still get it, if it is valid
        matplotlib.rcParams["backend"] = _backend

__all__ = ["Axes", "Bbox", "Figure", "cycler", "style", "ticker"]
