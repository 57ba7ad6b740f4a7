"""`plan --exact`: compile the step of the run on standard input, and print its memory."""

import json
import os
import sys

from pinfold.engines.engine import ALONE
from pinfold.nodes.train.spec.run import Run
from pinfold.spec.errors import describe_error
from pinfold.worker.environment import keep_libraries_at_home

if __name__ == "__main__":
    keep_libraries_at_home()
    sys.path.insert(0, sys.argv[1])  # The experiment's folder, which may hold its optimizer.
    try:
        from pinfold.engines.levanter.engine import open_levanter

        with open_levanter(Run.from_dict(json.load(sys.stdin)), ALONE) as engine:
            print(json.dumps(engine.step_memory()), flush=True)
    except Exception as error:
        print(describe_error(error), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)
