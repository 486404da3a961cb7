"""A check of your own, beside exoscope's. Its argument is a guest."""

import sys
from collections.abc import Iterator

import exoscope


@exoscope.check(severity="high")
def runs_from_tmp(guest: exoscope.Guest) -> Iterator[str]:
    for region in guest.regions():
        if region.executable and region.path and region.path.startswith("/tmp/"):
            yield f"process {region.pid} runs code from {region.path}"


with exoscope.open(sys.argv[1]) as guest:
    for finding in guest.check(extra=[runs_from_tmp]).findings:
        print(finding.severity, finding.check, finding.summary)
