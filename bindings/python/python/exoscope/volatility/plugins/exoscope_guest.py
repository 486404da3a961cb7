"""Gives `vol --plugin-dirs THIS_FOLDER` the option `--guest`."""

import exoscope.volatility.automagic  # noqa: F401
