"""`exoscope-vol`: Volatility's own command, with `--guest`."""

import importlib
import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("volatility3") is None:
        sys.exit("error: Volatility 3 is not installed\nhint: pip install volatility3 capstone")
    importlib.import_module("exoscope.volatility.automagic")
    importlib.import_module("volatility3.cli").main()
