"""Times training and encoding, beside tuned PyTorch. Run nothing else meanwhile."""

import itertools
import os
import statistics
import tempfile

from benchmarks.speed.isolation import Figures, alone
from benchmarks.speed.timing import NETWORKS
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.hardware import processor_has_bfloat16

CONTENDERS = {"tf-equivariant": "ours", "PyTorch": "in_torch"}
COLUMNS = {
    "training": ("Training, examples/s", ",.1f"),
    "memory": ("Peak MB", ",.0f"),
    "encoding": ("Encoding, images/s", ",.0f"),
    "latency": ("One image, ms", ".2f"),
}


def report(name: str, rounds: list[list[Figures]]) -> list[list[str]]:
    """Returns a row of medians for each contender, and one of our ratios to PyTorch by round."""

    def cell(key: str, who: int) -> str:
        return f"{statistics.median(each[who][key] for each in rounds):{COLUMNS[key][1]}}"

    def ratio(key: str) -> str:
        found = [ours[key] / theirs[key] for ours, theirs in rounds]
        return f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"

    timed = rounds[0][0]
    rows = [
        [f"{name}, {who}", *(cell(key, place) if key in timed else "" for key in COLUMNS)]
        for place, who in enumerate(CONTENDERS)
    ]
    return [*rows, ["Ratio", *(ratio(key) if key in timed else "" for key in COLUMNS)]]


def main() -> None:
    parser = Parser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--seconds", type=float, default=6, help="of each timing of training")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives their medians")
    arguments = parser.parse_args()
    # Where bfloat16 is emulated, nobody would use it.
    precisions = ["float32", *["bfloat16"] * processor_has_bfloat16()]
    with tempfile.TemporaryDirectory() as os.environ["TF_EQUIVARIANT_CACHE"]:
        for name, precision in itertools.product(arguments.networks, precisions):
            given = name, arguments.seconds, precision == "bfloat16"
            rounds = [
                [alone(module, "run", *given) for module in CONTENDERS.values()]
                for _ in range(max(arguments.rounds, 1))
            ]
            headings = [precision, *(title for title, _ in COLUMNS.values())]
            print(markdown(headings, report(name, rounds)), end="\n\n", flush=True)


if __name__ == "__main__":
    with console():
        main()
