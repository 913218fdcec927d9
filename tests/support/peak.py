"""peak.py COMMAND...: runs it, and prints its peak resident bytes as the last line of the output.

A child's peak starts at its parent's size, so pytest cannot measure its own children.
"""

import resource
import subprocess
import sys

status = subprocess.run(sys.argv[1:], check=False).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
