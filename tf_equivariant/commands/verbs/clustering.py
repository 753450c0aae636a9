"""The verbs that cluster features, and place new images in saved clusters."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Outcome, Run, head_export_lines
from tf_equivariant.commands.flags import (
    add_cluster_count,
    add_features,
    add_head_export,
    add_labels,
    add_moved_data,
    add_seed,
)
from tf_equivariant.core.errors import counted

# As many clusters as "auto" can choose, which still fit on one screen.
_MOST_LISTED = 20
# A mean silhouette below this shows no substantial structure (Kaufman and Rousseeuw, 1990).
_WEAK_SILHOUETTE = 0.25


def cluster(parser: ArgumentParser) -> Run:
    """Cluster images, and write a table and an HTML report."""
    add = parser.add_argument
    add_features(parser)
    add("--out", type=Path, required=True, metavar="DIR", help="a folder for the results")
    add_cluster_count(parser)
    add("--method", help="consensus, kmeans or spectral [consensus]")
    add_labels(parser, ", which names the clusters and is shown in the report")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument(
        "--previous",
        default=True,
        metavar="DIR",
        help="earlier results, whose cluster numbers and names are kept [--out]",
    )
    earlier.add_argument(
        "--renumber", dest="previous", action="store_false", help="keep no earlier number or name"
    )
    add_moved_data(parser)
    add_head_export(parser, "the clusters")
    add_seed(parser)

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import cluster

        found = cluster(**flags)
        lines = cluster_lines(found, flags["clusters"], flags["out"])
        return found, [*lines, *head_export_lines(found)]

    return run


def assign(parser: ArgumentParser) -> Run:
    """Place new images in saved clusters."""
    parser.add_argument("clusters", metavar="DIR", help="the folder that `cluster` wrote")
    add_features(parser, "the new images' features, from the same model")
    parser.add_argument("--out", required=True, metavar="NAME.csv", help="the table to write")

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import assign

        found = assign(**flags)
        return found, [*_size_lines(found), f"Wrote {found['out']}"]

    return run


def cluster_lines(found: dict[str, Any], clusters: str, out: Path) -> list[str]:
    lines = _size_lines(found)
    if found["kept"]:
        lines.append(f"Clusters that keep their earlier numbers and names: {len(found['kept'])}")
    if silhouettes := found["silhouettes"]:
        scores = ", ".join(f"{count}: {score:.2f}" for count, score in silhouettes.items())
        lines.append(
            f"Silhouette by number of clusters (under {_WEAK_SILHOUETTE} is weak): {scores}"
        )
        if clusters == "auto" and max(silhouettes.values()) < _WEAK_SILHOUETTE:
            lines.append("The clusters overlap, so choose a number that suits you: --clusters K")
    lines.append(f"Wrote {out / 'clusters.csv'} and {out / 'report.html'}")
    if found["given_labels"]:
        labels = counted(found["given_labels"], "label is", "labels are")
        lines.append(f"{labels} kept in {out / 'given-labels.csv'}")
    return lines


def _size_lines(found: dict[str, Any]) -> list[str]:
    """Returns the totals, and then a line for each cluster that has images."""
    sizes = {number: size for number, size in enumerate(found["sizes"]) if size}
    lines = [
        f"{counted(sum(sizes.values()), 'image')} in {counted(len(sizes), 'cluster')}; "
        f"{counted(found['outliers'], 'outlier')}"
    ]
    for number, size in list(sizes.items())[:_MOST_LISTED]:
        name = f" ({found['names'][number]})" if found["names"][number] else ""
        lines.append(f"  Cluster {number}{name}: {counted(size, 'image')}")
    if len(sizes) > _MOST_LISTED:
        lines.append(f"  and {counted(len(sizes) - _MOST_LISTED, 'more cluster')}")
    return lines
