"""Times training and encoding, beside tuned PyTorch and stock Keras. Run nothing else meanwhile."""

import os
import statistics
import sys
import tempfile

from benchmarks.speed.isolation import Figures, alone
from benchmarks.speed.timing import NETWORKS
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console

OURS, TORCH = "tf-equivariant", ("PyTorch, bfloat16", "PyTorch, float32")
CONTENDERS = {
    OURS: ("ours",),
    TORCH[0]: ("in_torch", True),
    TORCH[1]: ("in_torch", False),
    "Stock Keras, float32": ("in_keras",),
}
COLUMNS = {
    "training": ("Training, examples/s", ",.1f"),
    "memory": ("Peak MB", ",.0f"),
    "encoding": ("Encoding, images/s", ",.0f"),
    "latency": ("One image, ms", ".2f"),
}


def report(name: str, rounds: list[dict[str, Figures]], rates: Figures) -> str:
    found = {
        who: {key: statistics.median(each[who][key] for each in rounds) for key in figures}
        for who, figures in rounds[0].items()
    }
    rows = [
        [who, *(f"{x[k]:{form}}" for k, (_, form) in COLUMNS.items())] for who, x in found.items()
    ]
    ratios = [r[OURS]["training"] / max(r[who]["training"] for who in TORCH) for r in rounds]
    ratio = found[OURS]["training"] / max(found[who]["training"] for who in TORCH)
    shares = [found[OURS][key] * found[TORCH[0]][f"{key}_flop"] / rates[key] for key in rates]
    return (
        f"{markdown([name, *(title for title, _ in COLUMNS.values())], rows)}\n\n"
        f"Training is {ratio:.2f} times PyTorch's better "
        f"({min(ratios):.2f} to {max(ratios):.2f} by round). Reading the input takes "
        f"{found[OURS]['input_share']:.1%} of a step. Training and encoding reach "
        f"{shares[0]:.0%} and {shares[1]:.0%} of the matrix product's rate.\n"
    )


def main() -> None:
    parser = Parser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seconds", type=float, default=6, help="of each timing of training")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives their medians")
    arguments = parser.parse_args()
    rates = alone("ours", "product_rates", arguments.seconds)
    print(
        "A large matrix product, in GFLOP/s:", *(f"{v / 1e9:.0f} ({k})" for k, v in rates.items())
    )
    with tempfile.TemporaryDirectory() as os.environ["TF_EQUIVARIANT_CACHE"]:
        for name in arguments.networks:
            rounds = [
                {
                    who: alone(module, "run", name, arguments.seconds, *more)
                    for who, (module, *more) in CONTENDERS.items()
                }
                for _ in range(max(arguments.rounds, 1))
            ]
            print(report(name, rounds, rates))
            sys.stdout.flush()


if __name__ == "__main__":
    with console():
        main()
