"""With this folder on PYTHONPATH and SIMULATED_GPU=values or shapes, every Python process gets the simulated GPU."""

import os
import sys
from pathlib import Path

if "SIMULATED_GPU" in os.environ and "pip" not in sys.orig_argv:
    sys.path.insert(0, str(Path(__file__).parents[3]))
    from tests.simulated import simulate

    simulate(values=os.environ["SIMULATED_GPU"] != "shapes")
