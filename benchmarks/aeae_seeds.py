"""Trains the paper's AEAE briefly from many seeds, to show whether any collapses."""

import tempfile

from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.recipes import preset_config


def main() -> None:
    parser = Parser("python -m benchmarks.aeae_seeds", description=__doc__)
    parser.add_argument("--data", default="mnist")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    prepare_tensorflow()
    from tf_equivariant.training.trainer import train

    print("| Seed | Collapsed | Reconstruction spread | kNN | Untrained kNN |")
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            config = preset_config("aeae", "paper").replace(
                data=arguments.data,
                steps=arguments.steps,
                seed=seed,
                run_dir=folder,
                export_dir=f"{folder}/export",
            )
            summary = train(config) or {}
        names = "training_sample/reconstruction_spread", "knn", "knn_untrained"
        figures = " | ".join(f"{summary['metrics'][name]:.3f}" for name in names)
        print(f"| {seed} | {summary['collapsed']} | {figures} |", flush=True)


if __name__ == "__main__":
    with console():
        main()
