"""TCP ports for the ranks of a Paddle job, which no other test has meanwhile."""

import contextlib
import itertools
import socket

BLOCKS = range(12000, 32000, 1000)  # below those that the kernel hands out
TURNS = itertools.cycle(BLOCKS)  # a block that was just used still has closing connections


@contextlib.contextmanager
def block():
    """Gives the first of 1,000 ports. Holding the UDP port of that number claims them."""
    for first in itertools.islice(TURNS, len(BLOCKS)):
        with socket.socket(type=socket.SOCK_DGRAM) as claim:
            try:
                claim.bind(("127.0.0.1", first))
            except OSError:
                continue
            yield first
            return
    raise RuntimeError(f"more than {len(BLOCKS)} Paddle jobs run at once; use fewer test processes")
