"""Runs `oslo-ext` with these arguments, and then prints the seconds spent in convolutions."""

import atexit
import runpy
import time

from oslo_ext.ops import native

conv, seconds = native.module.conv, []


def timed(*args: object) -> None:
    start = time.perf_counter()
    conv(*args)
    seconds.append(time.perf_counter() - start)


native.module.conv = timed
atexit.register(lambda: print(sum(seconds)))
runpy.run_module("oslo_ext", run_name="__main__")
