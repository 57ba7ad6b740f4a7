import json

import pytest

from pinfold.engines.torch import trial
from pinfold.models import trials


@pytest.fixture(scope="session", autouse=True)
def trials_in_this_process():
    """Each would import torch anew. Tests of the launcher start them as users do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            trials, "_ask", lambda _, asked, *__: json.loads(json.dumps(trial.try_out(**asked)))
        )
        yield
