"""Each stated limit, passed by far, under a cap on memory and on processor time."""

import gzip
import sys

import pytest

from support.launching import call

CAPPED = """
import resource, runpy, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.argv = sys.argv[1:]
if sys.argv[0] == "pinfold":
    from pinfold.cli.main import main
    sys.exit(main())
runpy.run_path(sys.argv[0], run_name="__main__")
"""
TEXT = "launch.py --set data.train={}"
PAIRS = "launch.py plan --set dpo.beta=0.1 --set train.epochs=1 --set data.train={}"
ENDLESS = gzip.compress(b"a" * 2**22) * 2**10
"""4 GiB on one line."""


@pytest.mark.parametrize(
    ("command", "file", "content", "message"),
    [
        (TEXT, "a.txt.gz", ENDLESS, "at most 16,777,216 characters"),
        (TEXT, "a.jsonl", b"[" * 10**6, "nested too deeply"),
        (PAIRS, "a.json.gz", gzip.compress(b'{"chosen": "') + ENDLESS, "at most 16,777,216"),
        (PAIRS, "a.json", b'{"a":' * 10**6, "nested too deeply"),
        ("launch.py plan --cluster {}", "a.toml", b"#" * 2**25, "over the limit"),
        ("launch.py plan --cluster {}", "a.toml", b"a = " + b"[" * 10**6, "not valid TOML"),
        ("launch.py plan --set train.epochs=1e300", "a", b"", "limit of 10^9 steps"),
        ("launch.py --set model.width=16777216 --set model.layers=16777216", "a", b"", "GiB a"),
        ("launch.py --set train.batch_size=99999999999", "a", b"", "at most 16,777,216"),
        ("pinfold fit {}", "a.csv.gz", ENDLESS, "over the limit"),
        ("pinfold fit {}", "a.csv", b"params,tokens,loss\n" + b"1,2,3\n" * 10**5, "limit is 5,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_within_the_caps(experiment, command, file, content, message):
    (experiment.folder / file).write_bytes(content)
    template = ["--set", "data.chat_template={% for m in messages %}{{ m.content }}{% endfor %}"]
    words = command.format(file).split() + template * (command == PAIRS)
    assert message in call([sys.executable, "-c", CAPPED, *words], experiment.folder).expect(2).err
