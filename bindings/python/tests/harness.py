"""A test asks the program that runs it for the guest's own answers."""

import contextlib
import sys

TARGET = sys.argv[1]


def _exchange(line):
    print(line, flush=True)
    return input().replace("\x1f", "\n")


def ask(line):
    return _exchange(f"? {line}")


def order(line):
    return _exchange(f"! {line}")


def symbol(name):
    return int(ask(f"grep -m1 -E ' {name}($|\t)' /proc/kallsyms").split()[0], 16)


@contextlib.contextmanager
def raises(kind, cause=""):
    try:
        yield
    except kind as error:
        assert cause in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
