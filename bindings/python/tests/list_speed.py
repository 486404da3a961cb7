"""For each line of its input, lists a guest's processes that many times, and prints how many there are."""

import sys

import exoscope

with exoscope.open(sys.argv[1]) as guest:
    for line in sys.stdin:
        for _ in range(int(line)):
            if sys.argv[2] == "names":
                rows = [(process.pid, process.name) for process in guest.processes()]
            else:
                rows = [(process.pid, process.cmdline) for process in guest.processes()]
        print(len(rows), flush=True)
