"""exp108's own modules, and its plans against the published figures."""

import contextlib
import gzip
import json
import re
import shutil
import sys

import gemmi
import numpy as np
import pytest

from pinfold.data.batching.rows import joined
from pinfold.data.batching.transforms import RowTransform
from pinfold.data.tokens.questions import Option
from pinfold.data.tokens.tokenizer import Tokenizer
from support import ROOT, tiny
from support.launching import call, on_this_harness

FOLDER = ROOT / "experiments/exp108"


@pytest.fixture(scope="module")
def own():
    """As `uv run make_corpus.py` finds them: in the script's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER)
        import contacts
        import split
        import structures

        yield type("Modules", (), {"contacts": contacts, "split": split, "structures": structures})


def test_the_demo_document(own):
    found = [(0, 6, 0.2), (0, 7, 0.0005), (1, 7, 0.5), (2, 4, 0.9)]
    residues = ["MET", "ALA", "LEU", "LYS", "PHE", "SER", "VAL", "TRP"]
    assert own.contacts.document("demo", residues, [own.contacts.Contact(*c) for c in found]) == (
        "<contacts-v1> <begin_sequence> <p1559> <PHE> <p1555> <MET> <p1562> <TRP> <p1560> <SER> "
        "<c-term> <p1562> <p1561> <VAL> <p1556> <ALA> <n-term> <p1555> <p1557> <LEU> <p1558> <LYS> "
        "<begin_statements> <contact> <p1561> <p1555> <contact> <p1556> <p1562> <end>"
    )


def test_the_longest_chain_fits_1394_contacts(own):
    found = [own.contacts.Contact(i, i + 7, 0.5) for i in range(1900)]
    tokens = own.contacts.document("long", ["mse", "XYZ"] * 1000, found).split()
    assert (tokens.count("<contact>"), len(tokens)) == (1394, 8 + 2 * 2000 + 3 * 1394)
    assert tokens.count("<MET>") == tokens.count("<UNK>") == 1000


def test_the_vocabulary_and_the_committed_tokenizers(own, tmp_path):
    words = own.contacts.vocabulary()
    landmarks = {0: "pad", 6: "think", 10: "end", 86: "ALA", 105: "VAL", 143: "p0", 2843: "p2700"}
    assert {n: words[n][1:-1] for n in landmarks} == landmarks
    assert (len(set(words)), words[-1]) == (2845, "<UNK>")
    own.contacts.write_tokenizer(tmp_path)
    for file in tmp_path.iterdir():
        assert file.read_bytes() == (FOLDER / "tokenizer" / file.name).read_bytes()


def pdb(residues, gap=3.9):
    """A straight chain, whose last side chain lies `gap` Å from its first."""
    lines = []
    for number, name in enumerate(residues, 1):
        x = 3.8 * number
        side = (3.8, 20 + gap) if number == len(residues) else (x, 20 if number == 1 else 1.5)
        atoms = {"N": (x - 1.2, 0), "CA": (x, 0), "C": (x + 1.2, 0), "CB": side}
        lines += [
            f"ATOM  {number:5}  {atom:3} {name} A{number:4}    {ax:8.3f}{ay:8.3f}{0:8.3f}"
            f"  1.00  0.00           {atom[0]}  "
            for atom, (ax, ay) in atoms.items()
        ]
    return "\n".join([*lines, "END\n"])


CHAIN = ["MET", "ALA", "LEU", "LYS", "PHE", "SER", "VAL", "TRP"]


def test_contacts_are_the_same_however_the_structure_is_saved(own, tmp_path):
    text = pdb(CHAIN)
    structure = gemmi.read_pdb_string(text)
    structure.setup_entities()
    files = {
        "a.pdb": text.encode(),
        "a.Pdb": text.replace(" ", "\xa0", 9).encode(),
        "a.PDB.GZ": gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
        "a.ent": "\n".join(f"{line[:72]:72}1ABC 123" for line in text.splitlines()).encode(),
        "a.cif": structure.make_mmcif_document().as_string().encode("utf-8-sig"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        (chain,) = own.structures.read_chains(tmp_path / name)
        assert (chain.entry, chain.residues, chain.contacts) == ("a", CHAIN, [(0, 7, 1)]), name
    (tmp_path / "far.pdb").write_text(pdb(CHAIN, gap=4.1))
    assert next(own.structures.read_chains(tmp_path / "far.pdb")).contacts == []


def test_a_structure_that_is_cut_anywhere_is_never_read_short_in_silence(own, tmp_path, capsys):
    bare = pdb(CHAIN)
    structure = gemmi.read_pdb_string(bare)
    structure.setup_entities()
    cif = structure.make_mmcif_document().as_string().replace("\nloop_", "\n#\nloop_") + "#\n"
    for name, text in {"bare.pdb": bare, "a.pdb": "HEADER    X\n" + bare, "a.cif": cif}.items():
        first, warned = text.index("\nATOM" if name != "bare.pdb" else "ATOM"), 0
        for length in range(first, len(text) - 4, 7):
            (tmp_path / name).write_text(text[:length])
            with contextlib.suppress(own.structures.StructureError):
                list(own.structures.read_chains(tmp_path / name))
                assert "may be cut short" in capsys.readouterr().err, (name, length)
                warned += 1
        # Only a bare list of atoms may be whole without its last line.
        assert bool(warned) == (name == "bare.pdb")


def entries(file):
    return [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]


def test_the_script_keeps_near_twins_on_one_side_and_names_every_bad_file(tmp_path):
    chains = {"a": CHAIN * 2, "b": [*CHAIN, *CHAIN[:-1], "TYR"], "c": ["ASP", "GLU", "PRO"] * 5}
    for name, residues in chains.items():
        (tmp_path / f"{name}.pdb").write_text(pdb(residues))
    command = [sys.executable, FOLDER / "make_corpus.py", tmp_path]
    call([*command, "out"], tmp_path).expect(0)
    sides = [entries(tmp_path / f"out/{side}.jsonl.gz") for side in ("train", "validation")]
    assert [[row["entry"] for row in side] for side in sides] == [["a", "b"], ["c"]]
    assert "exists already" in call([*command, "out"], tmp_path).expect(2).err
    (tmp_path / "empty.pdb").touch()
    (tmp_path / "cut.cif.gz").write_bytes(gzip.compress(b"data_x\n" * 99)[:-9])
    message = call([*command, "other"], tmp_path).expect(2).err
    assert "empty.pdb" in message and "cut.cif.gz" in message and not (tmp_path / "other").exists()


def test_a_folder_of_structures_is_a_node_of_the_graph(tmp_path):
    (folder := tmp_path / "structures").mkdir()
    for name, residues in {"a": CHAIN * 2, "b": ["ASP", "GLU", "PRO"] * 5}.items():
        (folder / f"{name}.pdb").write_text(pdb(residues))
    exp108, options = on_this_harness("exp108", tmp_path / "exp108"), ["--structures", folder]
    assert [run["steps"] for run in exp108("plan", *options).runs] == [None] * 3
    (corpus,) = exp108("prepare", *options).json["artifacts"]
    assert corpus["final"] == {"train": 1, "validation": 1}
    assert [(r["steps"], r["state"]) for r in exp108("plan", *options).runs] == [(1, "planned")] * 3
    (folder / "empty.pdb").touch()
    assert "empty.pdb" in exp108("prepare", *options, code=1).json["artifacts"][0]["message"]


def test_no_validation_chain_of_the_sample_is_half_identical_to_a_training_chain(own):
    def residues(document):
        words = document.split(" <begin_statements>")[0].split()[2:]
        pairs = dict(zip(words[::2], words[1::2], strict=True))
        start = int(pairs["<n-term>"][2:-1])
        return tuple(pairs[f"<p{(start + k) % 2000}>"][1:-1] for k in range(len(pairs) - 2))

    (sample,) = ROOT.glob("shared/data/contacts-v1-*")
    train, validation = (
        {residues(row["document"]) for row in entries(sample / f"{side}.jsonl.gz")}
        for side in ("train", "validation")
    )
    assert max(own.split.identity(a, b) for a in validation for b in train) < 0.5


@pytest.fixture
def launch(tmp_path):
    """exp108's launch.py on the harness under test, with a hub that refuses every connection."""
    shutil.copytree(FOLDER / "tokenizer", tmp_path / "tokenizer")
    for file in (FOLDER / "launch.py", ROOT / "pyproject.toml", ROOT / "requirements.lock"):
        shutil.copy(file, tmp_path)
    command = [sys.executable, "launch.py", "--scale", "full", "--json"]
    return lambda *more: call([*command, *more], tmp_path, {"HF_ENDPOINT": "http://127.0.0.1:1"})


def test_full_scale_plans_the_published_runs_without_a_download(launch):
    runs = launch("plan").expect(0).runs
    assert [run["spec"]["optimizer"]["lr"] for run in runs] == [5e-4, 1e-3, 2e-3]
    assert {(run["parameters"], run["steps"]) for run in runs} == {(2_775_753_984, 71_312)}
    assert int(runs[0]["spec"]["schedule"]["warmup"] * runs[0]["steps"]) == 7_131
    assert launch("plan", "--variant", "deep").runs[0]["parameters"] == 2_931_093_504
    assert launch("plan", "--set", "train.batch_size=64").runs[0]["steps"] == 16 * 8_913
    assert launch("plan", "--published-loss").runs[0]["spec"]["train"]["count_padding"]


def test_full_scale_is_refused_here_before_any_download(launch):
    assert "GiB a device" in launch().expect(2).err


def test_a_redrawn_document_is_the_same_chain_written_anew(own):
    contacts = own.contacts
    transform = RowTransform(
        tiny.tiny_run().override(
            {
                "data.tokenizer": FOLDER / "tokenizer",
                "data.transform": "redraw:redraw",
                "model.vocab_size": 2845,
                "train.seq_len": 80,
            }
        )
    )
    found = [contacts.Contact(i, j, 0.5) for i, j in ((0, 6), (1, 7), (0, 9), (2, 11))]
    text = contacts.document("demo", contacts.AMINO_ACIDS[:12], found)
    tokenizer = Tokenizer.load(str(FOLDER / "tokenizer"))
    ids = np.array(tokenizer.encode([text])[0])

    def written(place):
        row = transform(joined([Option(ids, ids >= 0)], 80, 0), place)
        return tokenizer.backend.decode(row.tokens.tolist())

    def chain(text):
        first = int(re.search(r"<n-term> <p(\d+)>", text)[1])
        text = re.sub(r"<p(\d+)>", lambda at: str((int(at[1]) - first) % 2000), text)
        pairs = {frozenset(pair) for pair in re.findall(r"<contact> (\d+) (\d+)", text)}
        return set(re.findall(r"\d+ <[A-Z]+>|<c-term> \d+", text)), pairs

    texts = list(map(written, range(4)))
    assert len({text, *texts}) == 5 and written(2) == texts[2]
    assert len({tuple(re.findall("<[A-Z]+>", one)) for one in texts}) == 4
    assert all(chain(one) == chain(text) for one in texts) and len(chain(text)[0]) == 13


def test_the_search_starts_with_the_sweeps_own_runs(tmp_path):
    exp = on_this_harness("exp108", tmp_path / "exp108")
    full = ("plan", "--scale", "full", "--cluster", ROOT / "shared/clusters/slurm.toml")
    swept, searched = exp(*full), exp(*full, "--search")
    assert {r["name"]: r["id"] for r in searched.runs} == {r["name"]: r["id"] for r in swept.runs}
    search = searched.json["artifacts"][-1]
    assert search["most"]["gpu_hours"] == pytest.approx(12 * swept.runs[0]["gpu_hours"])
