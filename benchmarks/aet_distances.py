"""Figure 3 of the AETv2 paper: how well each distance follows the geodesic one of PG(2)."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.linalg import expm

from tf_equivariant.commands.console import Parser, console
from tf_equivariant.commands.startup import prepare_tensorflow
from tf_equivariant.core.storage import staged


def squared_distances(count: int, seed: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Returns random homographies' true distances [count] from the identity, and the others."""
    from tf_equivariant.geometry import geodesic_loss

    tangents = np.random.default_rng(seed).normal(size=(count, 3, 3))
    # The paper does not say so, but the algebra of PG(2) is traceless.
    tangents -= np.trace(tangents, axis1=1, axis2=2)[:, None, None] * np.eye(3) / 3
    matrices = expm(tangents.mT) @ expm(tangents - tangents.mT)  # Equation (5).
    return np.square(tangents).sum((1, 2)), {
        "Euclidean": np.square(matrices - np.eye(3)).sum((1, 2)),
        "Geodesic, on SR(3)": geodesic_loss(np.eye(3), matrices, 0.0).numpy(),
        "Geodesic loss, with its residual": geodesic_loss(np.eye(3), matrices).numpy(),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.aet_distances", description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="homographies for each seed")
    parser.add_argument("--seeds", type=int, default=10, help="the picture shows the first")
    parser.add_argument("--out", type=Path, default=Path("distances.png"))
    arguments = parser.parse_args()
    prepare_tensorflow()
    draws = [squared_distances(arguments.count, seed) for seed in range(arguments.seeds)]
    figure = Figure((11, 3.4), layout="constrained")
    for axes, (name, distances) in zip(figure.subplots(1, 3), draws[0][1].items(), strict=True):
        found = [np.corrcoef(true, others[name])[0, 1] for true, others in draws]
        print(f"{name}: r = {np.mean(found):.3f} ± {np.std(found, ddof=1):.3f}")
        axes.scatter(draws[0][0], distances, 3, alpha=0.4, linewidths=0)
        axes.set(title=f"{name}: r = {found[0]:.2f}", xlabel="Squared distance in PG(2)")
    figure.axes[0].set_ylabel("Squared distance")
    with staged(arguments.out) as partial:
        figure.savefig(partial, dpi=90)


if __name__ == "__main__":
    with console():
        main()
