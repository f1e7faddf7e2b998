"""The example configs, pointed at the public logs."""

import shutil
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def example_config(name, public_data, folder, extra=""):
    """Copy examples/<name>.toml into `folder`, beside a link to its data, and return its path.

    `extra` is TOML to append, such as a [kafka] table.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / name).exists():
        (folder / name).symlink_to(public_data.resolve() / name, target_is_directory=True)
    config = Path(shutil.copy(EXAMPLES / f"{name}.toml", folder))
    config.write_text(f"{config.read_text()}\n{extra}")
    return config
