"""What an artifact's function can read, write, run and reach."""

import http.server
import json
import os
import threading
from pathlib import Path

import pytest

from support.guarding import KERNELS, guard_of, log_of, with_landlock, with_module
from support.launching import is_alive
from support.pipeline import nodes, rewrite, states
from support.repos import replace_in

UNDECLARED = """\
import ctypes, glob, multiprocessing, os, sqlite3, subprocess, sys, urllib.request
from pathlib import Path

NUMBER = Path(OUTSIDE, "number.txt")

def by_path(out):
    NUMBER.read_text()

def by_climbing(out):
    Path(out, "../" * 30, str(NUMBER)[1:]).read_text()

def by_link(out):
    (out / "number.txt").symlink_to(NUMBER)

def by_database(out):
    sqlite3.connect(NUMBER)

def by_argument(out):
    subprocess.run(["cat", NUMBER])

def by_python(out):
    subprocess.run([sys.executable, "-c", f"open('{NUMBER}')"], check=True)

def by_spawning(out):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(NUMBER.read_text)

def by_listing(out):
    os.listdir(OUTSIDE)

def by_glob(out):
    glob.glob(f"{OUTSIDE}/*")

def by_system_file(out):
    Path("/etc/passwd").read_text()

def by_program(out):
    subprocess.run(["number"])

def by_pipeline(out):
    os.system("echo 1 | number | cat")

def by_variable(out):
    os.environ["NUMBER"]

def by_network(out):
    urllib.request.urlopen(URL)

def by_writing(out):
    NUMBER.write_text("8")

def forgiving(out):
    try:
        NUMBER.read_text()
    except OSError:
        return {"number": int(os.environ.get("NUMBER", 0))}

def natively(out):
    import pyarrow
    pyarrow.OSFile(str(NUMBER))

def by_script(out):
    subprocess.run(["sh", "-c", f"exec 3< $0{NUMBER}", ""], check=True, capture_output=True)

def by_native_link(out):
    ctypes.CDLL(None).symlink(bytes(NUMBER), bytes(out / "number.txt"))

def by_native_network(out):
    subprocess.run(["bash", "-c", f"exec 3<> /dev/tcp/127.0.0.1/{URL[17:]}"], check=True)

def forgiving_natively(out):
    import pyarrow
    try:
        pyarrow.OSFile(str(NUMBER))
    except OSError:
        pass

def by_relative_glob(out):
    list(Path("tokenizer").glob("*.json"))

def by_other_relative_glob(out):
    glob.glob("tokenizer/*")

def looking(out):
    os.makedirs("tokenizer/copy")
    (out / "made").touch()
    Path("script").write_text("echo 1 | number\\necho done")
    subprocess.run(["sh", "script"], check=True, capture_output=True)
    return {"found": Path(__file__).with_name("words.txt").exists()}

def declared(out, number):
    ran = subprocess.run("number | cat", shell=True, capture_output=True, check=True)
    return {
        "file": int(number.read_text()),
        "program": int(ran.stdout),
        "variable": int(os.environ["NUMBER"]),
        "secret": len(os.environ["LAB_TOKEN"]),
        "others": len({"OTHER", "VIRTUAL_ENV"} & set(os.environ)),
    }

def online(out):
    return {"status": urllib.request.urlopen(URL).status}
"""
DECLARED = """
    uses = {"tools": ["number", "cat"], "env": ["NUMBER", "LAB_TOKEN", "SORT_KEY"]}
    inputs = {"number": "../outside/number.txt"}
    return [own("declared", inputs=inputs, **uses), own("online", network=True)]
"""
READS = 'It may not read {0}/number.txt, which is not in its id. Declare it: inputs={{"number": "{0}/number.txt"}}, and open the path that the function gets for it'  # noqa: E501
ADVICE = {
    **dict.fromkeys(["by_path", "by_climbing", "by_link", "by_database", "by_argument"], READS),
    **dict.fromkeys(["by_python", "by_spawning", "by_native_link"], READS),
    **dict.fromkeys(["by_listing", "by_glob"], 'Declare it: inputs={{"outside": "{0}"}}'),
    **dict.fromkeys(["by_program", "by_pipeline"], 'Declare it: tools=["number"]'),
    **dict.fromkeys(["by_relative_glob", "by_other_relative_glob"], '{{"tokenizer": "tokenizer"}}'),
    "by_system_file": "It may not read /etc/passwd",
    "by_variable": 'Declare it: env=["NUMBER"]',
    "by_network": "or declare network=True",
    "by_writing": "It may not write {0}/number.txt",
}
NATIVE_ADVICE = {"natively": READS, "by_script": READS, "by_native_network": "exit status 1"}


@pytest.fixture(scope="module")
def url():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_program(outside, number):
    (program := outside / "number").write_text(f"#!/bin/sh\necho {number}\n")
    program.chmod(0o755)


def reaching(folder, url, body, kernel="new"):
    (outside := folder / "outside").mkdir()
    (outside / "number.txt").write_text("7")
    write_program(outside, 7)
    module = f"OUTSIDE, URL = {str(outside)!r}, {url!r}\n{UNDECLARED}"
    variables = {
        "NUMBER": "7",
        "OTHER": "1",
        "SORT_KEY": "timestamp",
        "LAB_TOKEN": "a-secret-value",
    }
    variables["PATH"] = f"{outside}:{os.environ['PATH']}"
    return with_module(folder / "exp", module, body, kernel), outside, variables


@pytest.mark.parametrize("kernel", KERNELS)
def test_what_is_undeclared_fails_with_the_line_that_declares_it(tmp_path, url, kernel):
    advice = ADVICE | (NATIVE_ADVICE if kernel == "new" else {})
    forgiving = ["forgiving", *(["forgiving_natively"] if kernel == "new" else [])]
    body = f"return [own(name, tools=['cat']) for name in {[*advice, *forgiving, 'looking']}]"
    experiment, outside, variables = reaching(tmp_path, url, body, kernel)
    found = nodes(experiment(code=1, env=variables))
    for name, wanted in advice.items():
        assert found[name]["state"] == "failed", name
        assert wanted.format(outside) in found[name]["message"], name
    assert found["by_path"]["message"].startswith("mine.py, line 8: It may not read")
    assert (outside / "number.txt").read_text() == "7"

    assert guard_of(found["looking"])["denied"] == ["read words.txt", "run number"]
    assert found["forgiving"]["final"] == {"number": 0}
    assert guard_of(found["forgiving"]) == {
        "audit_hook": True,
        "landlock": ["files", "programs", "network"] if kernel == "new" else [],
        "denied": [f"read {outside}/number.txt", "read the environment variable NUMBER"],
    }
    for name in forgiving:
        assert f"denied: read {outside}/number.txt (mine.py, line" in log_of(found[name])
        assert f"not allowed to read {outside}/number.txt" in found[name]["message"]


def test_what_is_declared_is_there_and_is_in_the_id(tmp_path, url):
    experiment, outside, variables = reaching(tmp_path, url, DECLARED)
    found = nodes(experiment(env=variables))
    wanted = {"file": 7, "program": 7, "variable": 7, "secret": 14, "others": 0}
    assert (found["declared"]["final"], found["declared"]["message"]) == (wanted, None)
    assert found["online"]["final"] == {"status": 200}
    stored = [file for file in (experiment.folder / "runs").rglob("*") if file.is_file()]
    assert not any(b"a-secret-value" in file.read_bytes() for file in stored)

    def planned(**changes):
        return nodes(experiment("plan", env=variables | changes))

    same = planned(LAB_TOKEN="another-secret", OTHER="2")
    assert [(one["state"], one["network"]) for one in same.values()] == [
        ("done", False),
        ("done", True),
    ]
    assert "the environment variable NUMBER changed" in planned(NUMBER="8")["declared"]["why"][0]
    assert "variable SORT_KEY changed" in planned(SORT_KEY="length")["declared"]["why"][0]
    write_program(outside, 8)
    assert "the program number changed" in planned()["declared"]["why"][0]
    assert nodes(experiment(env=variables))["declared"]["final"]["program"] == 8

    assert (
        "export LAB_TOKEN"
        in experiment("--store", tmp_path / "new", code=2, env=variables | {"LAB_TOKEN": ""}).err
    )
    assert (
        "The program number is in tools, and is not on the PATH" in experiment("plan", code=2).err
    )
    assert "online has the network open" in experiment.text("plan", "--only", "online").out


VANDAL = """\
import ctypes, os, shutil, subprocess

def vandal(out, data):
    file = data / "words.txt"
    attempts = [
        lambda: file.write_text("lost"),
        lambda: os.truncate(file, 0),
        lambda: file.chmod(0),
        file.unlink,
        lambda: shutil.rmtree(data),
        lambda: (data / "new.txt").touch(),
    ]
    refused = 0
    for attempt in attempts:
        try:
            attempt()
        except PermissionError:
            refused += 1
    ctypes.CDLL(None).truncate(bytes(file), 0)
    subprocess.run(f"echo lost > {file}", shell=True)
    return {"refused": refused, "is_link": file.is_symlink(), "letters": len(file.read_text())}
"""


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_large_input_cannot_be_written(tmp_path, kernel):
    experiment = with_module(tmp_path / "exp", VANDAL, "return []", kernel)
    (data := tmp_path / "data").mkdir()
    (data / "words.txt").write_text("precious")
    with (data / "large.bin").open("wb") as file:
        file.truncate(2**28 + 1)
    rewrite(experiment, 'return [own("vandal", inputs={"data": "../data"})]')
    final = nodes(experiment())["vandal"]["final"]
    assert (data / "words.txt").read_text() == "precious"
    assert (final["refused"], final["is_link"]) == (6, kernel == "new")
    assert final["letters"] == len("precious" if kernel == "new" else "lost\n")


LEAVING = """\
import multiprocessing, os, subprocess, time

def forgetful(out):
    print("started", subprocess.Popen(["sleep", "600"]).pid)

def detaching(out):
    subprocess.run("setsid sleep 600 & echo started $!", shell=True)

def unjoined(out):
    process = multiprocessing.Process(target=time.sleep, args=[600])
    process.start()
    print("started", process.pid)

def pooled(out):
    return {"sum": sum(multiprocessing.Pool(2).map(abs, [-1, -2]))}
"""


def test_a_child_that_is_still_running_fails_the_node_by_name(tmp_path):
    names = ["forgetful", "detaching", "unjoined", "pooled"]
    body = f"return [own(name, tools=['sleep', 'setsid']) for name in {names}]"
    found = nodes(with_module(tmp_path / "exp", LEAVING, body)(code=1))
    for name, program in zip(names, ["sleep", "sleep", "python"], strict=False):
        assert f"The function returned while {program}" in found[name]["message"]
        assert not is_alive(int(log_of(found[name]).partition("started ")[2].split()[0]))
    assert found["pooled"]["final"] == {"sum": 3}


CHANCE = """\
import glob, json, os, random, tempfile
from pathlib import Path

def drawn(out):
    import numpy
    folder, names = Path(tempfile.mkdtemp()), [f"{number}.txt" for number in range(40)]
    for name in names:
        (folder / name).touch()
    listings = [os.listdir(folder), glob.glob("*", root_dir=folder), next(os.walk(folder))[2]]
    listings += [[file.name for file in found] for found in (folder.iterdir(), folder.glob("*"))]
    (out / "drawn.json").write_text(json.dumps([list(set(names)), random.random(), numpy.random.rand()]))
    return {"sorted": sum(listing == sorted(names) for listing in listings)}
"""  # noqa: E501


def test_sets_listings_and_global_generators_leave_nothing_to_chance(tmp_path):
    experiment = with_module(tmp_path / "exp", CHANCE, "return [own('drawn')]")
    first, second = (nodes(experiment("--store", tmp_path / store))["drawn"] for store in "ab")
    assert first["final"] == {"sorted": 5}
    assert len({Path(one["path"], "drawn.json").read_text() for one in (first, second)}) == 1


SCHEMA = '''\
"""The module."""
import json
import pydantic

class Answer(pydantic.BaseModel):
    """Answer in one word."""

def schema(out):
    """Write the schema."""
    # A comment.
    (out / "schema.json").write_text(json.dumps(Answer.model_json_schema()))
'''


def test_a_docstring_that_a_library_reads_gives_a_new_result(tmp_path):
    experiment = with_module(tmp_path / "exp", SCHEMA, "return [own('schema')]")
    experiment()
    for unread in ("A comment", "Write the schema", "The module"):
        replace_in(experiment.folder / "mine.py", unread, "Other words")
    assert states(experiment("plan")) == {"schema": "done"}
    replace_in(experiment.folder / "mine.py", "one word", "two words")
    written = Path(nodes(experiment())["schema"]["path"], "schema.json").read_text()
    assert json.loads(written)["description"] == "Answer in two words."


LIBRARIES = """\
def with_numpy(out):
    import numpy as np
    np.save(out / "inverse.npy", np.linalg.inv(np.eye(64)))

def with_tables(out):
    import pandas as pd
    import pyarrow.dataset
    days = pd.date_range("2020-01-01", periods=4, tz="Europe/Paris")
    pd.DataFrame({"day": days, "n": range(4)}).to_parquet(out / "days.parquet")
    return {"rows": pyarrow.dataset.dataset(out).to_table().num_rows}

def with_matplotlib(out):
    import matplotlib.pyplot as plt
    plt.title("$x^2$")
    plt.savefig(out / "plot.png")
    plt.savefig(out / "plot.pdf")

def with_processes(out):
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import shared_memory
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        with ProcessPoolExecutor(2, context) as pool, context.Manager() as manager:
            manager.list([*pool.map(abs, [-1, -2])])
    multiprocessing.Array("i", 4)
    shared_memory.SharedMemory(create=True, size=8).unlink()

def with_the_standard_library(out):
    import getpass, mimetypes, platform, socket, ssl, tempfile, uuid, zoneinfo
    from pathlib import Path
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a/b").mkdir(parents=True)
    platform.platform(), platform.processor(), platform.architecture(), getpass.getuser()
    mimetypes.guess_type("a.txt"), zoneinfo.ZoneInfo("Asia/Tokyo"), ssl.create_default_context()
    socket.gethostname(), uuid.uuid4()

def with_joblib(out):
    from joblib import Parallel, delayed
    return {"sum": sum(Parallel(2)(delayed(abs)(n) for n in (-1, -2)))}

def with_jax(out):
    import jax
    return {"slope": jax.jit(jax.grad(lambda x: x**2))(3.0)}

def with_transformers(out, tokenizer):
    import transformers
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(tokenizer)
    return {"tokens": len(loaded("w1 w2")["input_ids"])}

def with_torch(out):
    import torch
    import transformers
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(out)
    transformers.AutoModelForCausalLM.from_pretrained(out)
    doubled = torch.compile(lambda rows: (2 * rows).sum())
    for method in ("fork", "spawn"):
        options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
        loader = torch.utils.data.DataLoader(torch.arange(8.0), 4, **options)
        total = sum(doubled(rows) for rows in loader)
    return {"total": total}
"""


def assert_all_work_undenied(experiment):
    found = nodes(experiment(code=None))
    assert {name: one["message"] for name, one in found.items()} == dict.fromkeys(found)
    assert all(one["state"] == "done" and not guard_of(one)["denied"] for one in found.values())
    return found


@with_landlock
def test_the_usual_libraries_need_no_declaration(tmp_path):
    names = ["numpy", "tables", "matplotlib", "processes", "the_standard_library", "joblib", "jax"]
    body = f"""
        tokenizing = own("with_transformers", inputs={{"tokenizer": "tokenizer"}})
        return [tokenizing, *(own(f"with_{{name}}") for name in {names})]
    """
    without_torch = LIBRARIES.partition("def with_torch")[0]
    found = assert_all_work_undenied(with_module(tmp_path / "exp", without_torch, body))
    assert found["with_jax"]["final"] == {"slope": 6}


@with_landlock
@pytest.mark.engine
def test_torch_loads_and_compiles_with_no_declaration(tmp_path):
    module = "def with_torch" + LIBRARIES.partition("def with_torch")[2]
    body = "return [own('with_torch')]"
    found = assert_all_work_undenied(with_module(tmp_path, module, body, framework="transformers"))
    assert found["with_torch"]["final"] == {"total": 56}
