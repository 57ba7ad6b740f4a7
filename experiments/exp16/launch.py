import pinfold as pf

ERA5 = pf.missing("The published store is private. Pass --set data.train=FOLDER_OR_URL of a Zarr.")
SAMPLES_AN_EPOCH = 140_227

# fmt: off
#             width  blocks  heads  head depth  stochastic depth  peak rate  final rate
PUBLISHED = {
    "tiny":   ( 256,     10,     8,          2,              0.1,      1e-4,       1e-5),
    "small":  ( 768,     12,     8,          4,              0.1,      1e-4,       8e-5),
    "medium": (2048,     20,    16,          8,              0.2,      5e-4,       5e-5),
}
SMALL = {
    "nano":   (  64,      2,     4,          1,              0.1,      3e-3,       3e-4),
    "micro":  ( 128,      4,     4,          2,              0.1,      2e-3,       2e-4),
}
# fmt: on


def runs(scale: pf.Scale, devices: tuple[int, ...] = (1,)) -> list[pf.Run]:
    """Which hardware trains ClimaX fastest? The verb `benchmark` measures it.

    --devices sweeps device counts, as in 1,8,16. Each device takes one sample a step. On a CPU, a
    device is a process.
    """
    base = pf.Run(
        name="climax",
        model=pf.Transformer(architecture="custom", layers=1, width=4, mlp_width=16, heads=1),
        torch=pf.Torch(task="forecast:Forecast"),
        optimizer=pf.AdamW(lr=1e-4, beta2=0.95, eps=1e-8, weight_decay=0.1, clip=1),
        schedule=pf.Schedule(shape="cosine", warmup=0.05),
        data=pf.Data(train=pf.Source(path=ERA5, raw=True)),
        train=pf.Training(steps=1, batch_size=1, seq_len=45 * 90, precision="bfloat16"),
        execution=pf.Execution(
            mesh=pf.Mesh(fsdp=1), compile=False, gradient_checkpointing=False, loader_workers=8
        ),
    )
    if min(devices, default=0) < 1:
        raise pf.InputError("--devices takes counts of at least 1, as in 1,8.")
    if scale != "full":
        grid = {"rows": 16, "columns": 32, "hours": 96 if scale == "smoke" else 336}
        store = pf.Artifact(name="weather", function="synthetic:write_weather", options=grid)
        changes = {"data.train": store, "data.validation": store, "data.validation.raw": True}
        base = base.override(changes | LAPTOP | (SMOKE if scale == "smoke" else {}))
    sizes = {"full": PUBLISHED, "laptop": SMALL, "smoke": {"nano": SMALL["nano"]}}[scale]
    return [
        base.override(
            {
                "name": f"{size}-x{count}",
                "model.width": width,
                "model.mlp_width": 4 * width,
                "model.layers": blocks,
                "model.heads": heads,
                "torch.options.head_depth": head_depth,
                "torch.options.drop_path": drop_path,
                "optimizer.lr": peak,
                "schedule.floor": round(final / peak, 6),
                "train.batch_size": count,
                "execution.devices": count,
            }
            | ({"train.steps": 100 * -(-SAMPLES_AN_EPOCH // count)} if scale == "full" else {})
        )
        for size, (width, blocks, heads, head_depth, drop_path, peak, final) in sizes.items()
        for count in devices
    ]


LAPTOP: dict[str, object] = {
    "torch.options.rows": 16,
    "torch.options.columns": 32,
    "torch.options.train_period": "2004-01-01/2004-01-11",
    "torch.options.validation_period": "2004-01-13/2004-01-14",
    "train.steps": 800,
    "train.seq_len": 4 * 8,
    "train.precision": "float32",
    "train.evaluations": 5,
    "execution.loader_workers": 0,
}
SMOKE: dict[str, object] = {
    "torch.options.train_period": "2004-01-01/2004-01-03",
    "torch.options.validation_period": "2004-01-04/2004-01-04",
    "train.steps": 12,
    "train.evaluations": 2,
}

if __name__ == "__main__":
    pf.launch(runs)
