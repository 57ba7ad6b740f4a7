import pinfold as pf

SAMPLE = "../../shared/data/contacts-v1-a75b3577"
SIDES = ("train", "validation")


def runs(scale: pf.Scale, max_residues: int = 511) -> list[pf.Node]:
    """Which residues and contacts do the sample's chains have? Every scale is the same."""
    documents = pf.Artifact(
        name="documents",
        function="selecting:select_chains",
        inputs={side: f"{SAMPLE}/{side}.jsonl.gz" for side in SIDES},
        options={"max_residues": max_residues},
        tools=("jq",),
    )
    chains = pf.Map(
        name="chains",
        function="tables:chain_rows",
        source=pf.Source(path=documents.as_path()),
        batches=True,
        outputs=SIDES,
    )
    return [
        pf.Artifact(name="census", function="census:count", inputs={"chains": chains.as_path()})
    ]


if __name__ == "__main__":
    pf.launch(runs)
