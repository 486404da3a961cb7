"""`exoscope-vol`: Volatility's own command, with `--guest`."""

import importlib
import importlib.util
import io
import sys

#: Volatility prints a guest's names as they are. Its own output needs no control character but these.
ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\t\n\r"}


class Harmless(io.TextIOWrapper):
    """Standard output, on which a guest's text cannot drive a terminal."""

    def write(self, text: str, /) -> int:
        super().write(text.translate(ESCAPES).replace("\r\n", "\n").replace("\r", "\\r"))
        return len(text)


def main() -> None:
    if importlib.util.find_spec("volatility3") is None:
        sys.exit("error: Volatility 3 is not installed\nhint: pip install volatility3 capstone")
    importlib.import_module("exoscope.volatility.automagic")
    sys.stdout = Harmless(
        sys.stdout.buffer, sys.stdout.encoding, "backslashreplace", line_buffering=sys.stdout.isatty()
    )
    importlib.import_module("volatility3.cli").main()
