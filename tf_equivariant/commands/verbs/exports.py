"""The verbs that export a model and serve it."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Outcome, Run


def export(parser: ArgumentParser) -> Run:
    """Export a run's newest checkpoint as a SavedModel."""
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="a run folder, finished or not")
    add("--export-dir", type=Path, metavar="DIR", help="by default where the trainer exports")

    def run(run_dir: Path, export_dir: Path | None) -> Outcome:
        from tf_equivariant.training.run_folder import RunFolder

        RunFolder(run_dir).record()  # Refuses any other folder before TensorFlow loads.
        from tf_equivariant.training.trainer import export_run

        version = export_run(run_dir, export_dir)
        return {"export": str(version.resolve())}, [f"Export: {version}"]

    return run


def serving_config(parser: ArgumentParser) -> Run:
    """Configure TF Serving, and print the commands that start it."""
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an export folder, or one version in it")
    add("--out", type=Path, default="serving", metavar="DIR", help="for the two files [serving]")
    add("--name", help="the model's name in URLs; by default its folder's")

    def run(**flags: Any) -> Outcome:
        from tf_equivariant.exports.serving import write_serving_config

        made = write_serving_config(**flags)
        return made, [
            f"Wrote models.config and batching.config in {flags['out']}. "
            "Start either of these; both serve this machine only.",
            f"  {made['docker']}",
            f"    The model is then at {made['url']}",
            f"  {made['server']}",
            f"    The model is then at {made['server_url']}",
        ]

    return run
