"""Copy a corpus to another store, with the manifest that names its content.

Run it again to go on after an interruption. If nothing has changed, it copies nothing.

examples:
  pinfold stage corpus/ s3://bucket/data/corpus --cluster coreweave
  pinfold stage 'hf://datasets/OWNER/NAME@COMMIT/data/*.parquet' /scratch/corpus
"""

import argparse
import dataclasses
import logging
from pathlib import Path

from pinfold.backends.profiles import load_cluster
from pinfold.cli.command import Result
from pinfold.data.sources.staging import Stager
from pinfold.spec.errors import InputError
from pinfold.spec.field_types import FieldType, Range
from pinfold.spec.paths import check_path
from pinfold.spec.sources import Source
from pinfold.store.credentials import credentials_problem
from pinfold.store.runs import Store

_MOST_WORKERS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, folder, glob or fsspec URL")
    parser.add_argument("destination", metavar="DEST", help="an empty folder or prefix")
    parser.add_argument("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")
    parser.add_argument("--raw", action="store_true", help="every file, as of a Zarr store")
    formats = Source.field_types()["format"].choices
    parser.add_argument("--format", choices=formats, help="of files whose names do not say")
    parser.add_argument("--workers", type=int, default=8, metavar="N", help="default: 8")


def run(options: argparse.Namespace) -> Result:
    check_path(options.source, "SOURCE")
    check_path(options.destination, "DEST")
    FieldType(int, bounds=Range(at_least=1, at_most=_MOST_WORKERS)).check(
        options.workers, "--workers"
    )
    if options.cluster:
        load_cluster(options.cluster, Path.cwd())
    for url in (options.source, options.destination):
        if problem := credentials_problem(url):
            raise InputError(problem)
    stager = Stager(
        options.source, options.destination, options.workers, options.raw, options.format
    )
    Store.open(options.destination).check_writable("Fix that, or choose another DEST.")
    try:
        staged = stager.run()
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("The same command goes on from here.")
        raise
    text = (
        f"Copied {staged.copied_files:,} of {staged.files:,} files "
        f"({staged.copied_bytes / 2**20:,.1f} of {staged.bytes / 2**20:,.1f} MiB) to "
        f"{options.destination}.\nsha256: {staged.sha256}"
    )
    return Result(text, {"destination": options.destination, **dataclasses.asdict(staged)})
