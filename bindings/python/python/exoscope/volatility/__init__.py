"""Runs Volatility 3's own plugins on a live guest. Importing `automagic` gives its command `--guest`."""
