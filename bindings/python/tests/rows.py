"""Prints a listing as the command's JSON would have it. The guest is closed before the rows are read."""

import json
import sys

import exoscope

with exoscope.open(sys.argv[1]) as guest:
    rows = getattr(guest, sys.argv[2])()
for row in rows:
    fields = {name: getattr(row, name) for name in dir(row) if not name.startswith("_")}
    print(json.dumps(fields | {name: hex(fields[name]) for name in ("address", "base") if name in fields}))
