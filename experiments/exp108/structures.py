"""Reading protein chains from PDB and mmCIF files, and finding their contacts.

The contacts here are a stand-in: observed side-chain heavy atoms within 4 Å. The published corpus
scores rotamers with pyconfind, which needs a download at run time. The two are not equivalent.
"""

import codecs
import collections
import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gemmi
from contacts import MIN_SEPARATION, Contact, canonical_residue

CONTACT_ANGSTROMS = 4.0
MAX_FILE_BYTES = 2**29
STRUCTURE_FILE = re.compile(r"(.+)\.(pdb|ent|cif|mmcif)(\.gz)?", re.IGNORECASE)
_PDB_HEADING = re.compile("HEADER|TITLE|REMARK|SEQRES|CRYST1|MODEL")
_BACKBONE = ("N", "CA", "C", "O", "OXT")


class StructureError(Exception):
    pass


@dataclass(frozen=True)
class Chain:
    entry: str
    residues: list[str]
    contacts: list[Contact]


def read_chains(file: Path) -> Iterator[Chain]:
    """The first model's protein chains. Where there are several, each entry names its chain."""
    structure = _read_structure(file)
    structure.setup_entities()
    structure.remove_alternative_conformations()
    structure.remove_hydrogens()
    peptides = (gemmi.PolymerType.PeptideL, gemmi.PolymerType.PeptideD)
    chains = [c for c in structure[0] if c.get_polymer().check_polymer_type() in peptides]
    stem = STRUCTURE_FILE.sub(r"\1", file.name)
    for chain in chains:
        residues = list(chain.get_polymer())
        entry = stem if len(chains) == 1 else f"{stem}_{chain.name}"
        yield Chain(entry, [canonical_residue(r.name) for r in residues], _contacts(residues))


def _read_structure(file: Path) -> gemmi.Structure:
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise StructureError(f"{file}: it is over the limit of {MAX_FILE_BYTES:,} bytes")
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        lines = content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines()
        # PDB is read by column, and a no-break space from a web page is two bytes wide.
        text = "\n".join(lines).replace("\xa0", " ") + "\n"
        if is_cif := bool(re.search(r"(?im)^[^\S\n]*data_", text)):
            structure = gemmi.make_structure_from_block(gemmi.cif.read_string(text)[0])
        else:
            structure = _parse_pdb(text)
    except (OSError, EOFError, zlib.error, ValueError, RuntimeError) as error:
        raise StructureError(f"{file}: {' '.join(str(error).split())}") from error
    if not len(structure) or not structure[0].count_atom_sites():
        raise StructureError(f"{file}: it holds no atoms")
    _check_ending(file, lines, structure, is_cif)
    return structure


def _check_ending(file: Path, lines: list[str], structure: gemmi.Structure, is_cif: bool) -> None:
    """gemmi reads a file that is cut short as a shorter protein. Only a last line says it ended."""
    lines = [line.strip() for line in lines if line.strip()]
    atoms = [n for n, line in enumerate(lines) if line.startswith(("ATOM", "HETATM"))]
    if not atoms:
        return
    after, closing = lines[atoms[-1] + 1 :], "#" if is_cif else "END"
    # Anything after the atoms of an mmCIF file shows that they are all there.
    marks = ("#", "loop_", "_") if is_cif else ("END", "CONECT", "MASTER")
    if any(line.startswith(marks) for line in after):
        return
    # Programs that write a heading also write an end; a bare list of atoms may have neither.
    has_heading = "#" in lines if is_cif else any(map(_PDB_HEADING.match, lines[: atoms[0]]))
    last, earlier = lines[atoms[-1]], lines[atoms[max(0, len(atoms) - 2)]]
    is_torn = len(last.split()) < len(earlier.split()) if is_cif else len(last) < len(earlier) - 2
    if has_heading or is_torn or "ATOM".startswith(lines[-1]) or _ends_inside_a_residue(structure):
        raise StructureError(
            f"{file}: it is cut short. Fetch it again or, if it is whole, end it with a line "
            f"that says {closing}"
        )
    print(f"{file}: it has no last line {closing}, so it may be cut short", file=sys.stderr)


def _ends_inside_a_residue(structure: gemmi.Structure) -> bool:
    *earlier, last = (residue for chain in structure[-1] for residue in chain)
    backbone = {atom.name for residue in earlier[-1:] for atom in residue} & {"N", "CA", "C", "O"}
    return last.het_flag != "H" and not backbone <= {atom.name for atom in last}


def _parse_pdb(text: str) -> gemmi.Structure:
    try:
        return gemmi.read_pdb_string(text)
    except RuntimeError:
        # Old files have a line number where newer ones have the element and the charge.
        return gemmi.read_pdb_string(text, max_line_length=72)


def _contacts(residues: list[gemmi.Residue]) -> list[Contact]:
    """A pair's degree is how many of its atom pairs are close, so the tightest are kept first."""
    side_chains = gemmi.Chain("A")
    for residue in residues:
        atoms = gemmi.Residue()
        for atom in residue:
            if atom.name not in _BACKBONE:
                atoms.add_atom(atom)
        side_chains.add_residue(atoms)
    model = gemmi.Model(1)
    model.add_chain(side_chains)
    # An empty unit cell leaves out the crystal's symmetry mates.
    search = gemmi.NeighborSearch(model, gemmi.UnitCell(), CONTACT_ANGSTROMS + 1).populate()
    close = collections.Counter(
        (i, mark.residue_idx)
        for i, residue in enumerate(side_chains)
        for atom in residue
        for mark in search.find_atoms(atom.pos, "\0", radius=CONTACT_ANGSTROMS)
        if mark.residue_idx - i >= MIN_SEPARATION
    )
    return [Contact(i, j, count) for (i, j), count in close.items()]
