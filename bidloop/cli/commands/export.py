"""`bidloop export`."""

import json
from pathlib import Path

import click

from bidloop_contract.errors import InputError

MODEL_FILE = "integer.onnx"
RECIPE_FILE = "slots.json"


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), help="Folder to write to.")
@click.option("--version", "number", type=int, help="By default, the current or latest one.")
def command(source: Path, out: Path, number: int | None) -> None:
    """Write a version with integer inputs, for other ONNX runtimes.

    SOURCE is the folder of a version or a backtest, or a config, to read its model topic.
    integer.onnx uses standard operators only, and slots.json says how to compute its input.
    """
    from bidloop.bidder.scoring.scorer import example_tensors
    from bidloop.versions.stored_versions import open_version
    from online_models.export.portable import integer_model, slot_recipe

    scorer, model = open_version(source, number)
    manifest = scorer.manifest
    slots = model.slots(example_tensors(manifest)).tolist()
    recipe = manifest.model_dump(include={"version", "categorical", "numeric", "outputs"})
    recipe |= slot_recipe(model)
    recipe["examples"] = [
        example.model_dump() | {"slots": own}
        for example, own in zip(manifest.examples, slots, strict=True)
    ]
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / MODEL_FILE).write_bytes(integer_model(model))
        (out / RECIPE_FILE).write_text(json.dumps(recipe, indent=1), "utf-8")
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{out} cannot be written: {error.strerror}. Change --out.") from None
    click.echo(f"Wrote version {manifest.version} to {out / MODEL_FILE} and {out / RECIPE_FILE}")
