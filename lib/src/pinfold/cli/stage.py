"""Copy a corpus to another store, with the manifest that names its content.

Run it again to go on after an interruption. If nothing has changed, it copies nothing.

examples:
  pinfold stage corpus/ s3://bucket/data/corpus --cluster coreweave
  pinfold stage 'hf://datasets/OWNER/NAME@COMMIT/data/*.parquet' /scratch/corpus
"""

import argparse

from pinfold.spec.sources import Source
from pinfold.workspace.result import Result
from pinfold.workspace.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, folder, glob or fsspec URL")
    parser.add_argument("destination", metavar="DEST", help="an empty folder or prefix")
    parser.add_argument("--cluster", metavar="NAME|FILE", help="take S3 settings from a profile")
    parser.add_argument("--raw", action="store_true", help="every file, as of a Zarr store")
    formats = Source.field_types()["format"].choices
    parser.add_argument("--format", choices=formats, help="of files whose names do not say")
    parser.add_argument("--workers", type=int, default=8, metavar="N", help="default: 8")


def run(options: argparse.Namespace) -> Result:
    return Workspace.stage(
        options.source,
        options.destination,
        cluster=options.cluster,
        raw=options.raw,
        format=options.format,
        workers=options.workers,
    )
