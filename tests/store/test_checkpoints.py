from pathlib import Path

import pytest

from pinfold.spec.errors import InputError
from pinfold.store.checkpoints import CheckpointShelf
from pinfold.store.location import Location


@pytest.fixture
def shelf(tmp_path):
    shelf = CheckpointShelf(Location.parse(tmp_path))
    for step in (0, 2, 10, 11):
        with shelf.writing(step) as target:
            Path(target, "state").write_text("x")
        shelf.commit(step, f"hash{step}")
    return shelf


def test_only_a_checkpoint_with_its_marker_counts_and_the_rest_is_swept(shelf, tmp_path):
    for name in ("step-12", "step-13.partial", "notes"):
        (tmp_path / name).mkdir()
    assert (shelf.choose(None), shelf.weights_sha256(10)) == (11, "hash10")
    shelf.rewind(10)
    assert shelf.folder.names() == ["notes", "step-0", "step-10", "step-2"]


@pytest.mark.parametrize(
    ("keep", "good", "left"), [(2, 11, [10, 11]), (1, 9, [2, 11]), (None, 11, [0, 2, 10, 11])]
)
def test_pruning_spares_the_last_good_checkpoint(shelf, keep, good, left):
    shelf.prune(keep, good)
    assert shelf.steps() == left


def test_a_missing_step_lists_the_kept_ones(shelf):
    with pytest.raises(InputError, match="Choose from: 0, 2, 10, 11"):
        shelf.choose(5)


def test_pruning_spares_a_checkpoint_that_another_run_started_from(shelf):
    shelf.protect(2, "child")
    shelf.prune(1, 11)
    assert shelf.steps() == [2, 11]
