"""The loop of a worker that conftest.py's `serve` calls into."""

import json
import os
import sys
import traceback


def answer_calls(functions):
    """Each line of standard input is [name, arguments] in JSON, and gets one line in reply."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what libraries print is no reply
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            reply = {"result": functions[name](**arguments)}
        except (Exception, SystemExit):
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)
