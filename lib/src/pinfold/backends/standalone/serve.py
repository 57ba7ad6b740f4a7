"""A server for the launcher's calls on a scheduler's client, with a line of JSON each way.

It runs until the launcher leaves. The argument is the file whose `Calls` has the methods.
"""

import contextlib
import json
import os
import runpy
import sys


def main(file: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The client's own prints must not pass for answers.
    with contextlib.ExitStack() as resources:
        calls = runpy.run_path(file)["Calls"](resources)
        for line in sys.stdin:
            request = json.loads(line)
            try:
                answer = {"value": getattr(calls, request["method"])(*request["arguments"])}
            except Exception as error:  # No client has one kind of error.
                answer = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # The client's threads would only delay a normal exit.
