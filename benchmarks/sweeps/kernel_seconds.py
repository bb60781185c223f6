"""Runs `oslo-ext` with these arguments, and then prints the seconds spent in convolutions."""

import sys
import time

from oslo_ext import cli


def main() -> int:
    from oslo_ext.ops import native

    conv, seconds = native.module.conv, []

    def timed(*args: object) -> None:
        start = time.perf_counter()
        conv(*args)
        seconds.append(time.perf_counter() - start)

    native.module.conv = timed
    status = command()
    print(sum(seconds))
    return status


if __name__ == "__main__":
    command, cli.main = cli.main, main  # so that torch is imported as the command imports it
    sys.exit(cli.program())
