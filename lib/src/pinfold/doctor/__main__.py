"""`pinfold doctor` with nothing installed: `python lib/src/pinfold/doctor`, in a checkout."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 12):  # noqa: UP036
        sys.exit("error: this needs Python 3.12 or later. Run it with such a one.")
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [os.path.dirname(os.path.dirname(here)), *(p for p in sys.path if p != here)]
    from pinfold.doctor.examination import main

    sys.exit(main())
