#!/bin/bash
# The real Python, but it does not render a report's figures, which takes seconds for each.
[[ $2 == --cfg ]] && exec "$REAL_PYTHON" "$@"
exec "$REAL_PYTHON" -c '
import runpy, sys
from matplotlib.figure import Figure
Figure.savefig = lambda *_, **__: None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")' "$@"
