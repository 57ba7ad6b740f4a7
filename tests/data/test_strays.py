import re
import shlex

import pytest

from pinfold import InputError, Source
from pinfold.data.sources.files import content_digest, files_of


def folder_of(tmp_path, names):
    for name in names:
        (tmp_path / "a [b]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a [b]" / name).write_text(name)
    return str(tmp_path / "a [b]")


@pytest.mark.parametrize(
    ("data", "strays", "what"),
    [
        ("0.jsonl 1.jsonl.gz", "SHA256SUMS.txt urls.txt", "format"),
        ("x/0.parquet y/0.parquet", "x/stats.json", "format"),
        ("0.jsonl", "state.json", "format"),
        ("0.jsonl 1.jsonl", "1.jsonl.zst", "twice"),
        ("train-0.parquet train-1.parquet", "test-0.parquet", "split"),
        ("en/train/0.txt en/train/1.txt", "en/Validation/0.txt", "split"),
        ("wiki.train.txt", "wiki.valid.txt wiki.test.txt", "split"),
        ("part-0.jsonl part-1.jsonl", "dev.jsonl", "split"),
        ("a.jsonl a1.jsonl", "b_val.jsonl", "split"),
        ("trainset.txt", "testset.txt", "split"),
        ("train_prefs-00000-of-00001.parquet", "train_sft-00000-of-00001.parquet", "split"),
        ("book1.txt book2.txt", "md5sums.txt", "describe"),
    ],
)
@pytest.mark.parametrize("ending", ["", "/*"])
def test_strays_are_named_with_a_glob_that_gives_just_the_data(
    tmp_path, data, strays, what, ending
):
    folder = folder_of(tmp_path, [*data.split(), *strays.split()])
    with pytest.raises(InputError, match=what) as raised:
        content_digest(Source(path=folder + ending))
    assert strays.split()[0].rpartition("/")[2] in str(raised.value)
    pattern = shlex.split(re.search("Choose: (.*?) for", str(raised.value))[1])[0]
    found = [str(file).removeprefix(f"{folder}/") for file in files_of(Source(path=pattern))]
    assert found == data.split()
    assert len(files_of(Source(path=folder, all_files=True))) == len(f"{data} {strays}".split())


@pytest.mark.parametrize(
    "names",
    [
        "0.jsonl 1.jsonl.gz 2.ndjson README.md .hidden.txt",
        "the-test-of-time.txt a-dev-story.txt night-train.txt state.txt golf-links.txt",
        "test-0.parquet test-1.parquet",
        "train-0.txt extra.txt",
    ],
)
def test_one_data_set_is_not_refused(tmp_path, names):
    found = files_of(Source(path=folder_of(tmp_path, names.split())))
    assert len(found) == len([name for name in names.split() if name[0] not in "R."])


def test_a_copy_under_another_name_is_named(tmp_path):
    folder = folder_of(tmp_path, ["a.txt", "b.txt"])
    (tmp_path / "a [b]/a (1).txt").write_text("a.txt")
    with pytest.raises(InputError, match=r"a\.txt has the same content as .*a \(1\)\.txt"):
        content_digest(Source(path=folder))
