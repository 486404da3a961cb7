"""Prints the folder that gives Volatility's own `vol --plugin-dirs FOLDER` the option `--guest`."""

import pathlib

print(pathlib.Path(__file__).with_name("plugins"))
