"""The verbs that work on feature files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run
from tf_equivariant.commands.flags import TABLE_COLUMNS, add_table_columns
from tf_equivariant.core.errors import counted

FEATURES_HELP = "an .npz file from `embed`, or several"
LABELS_HELP = "a table of file name and label"
MOVED_HELP = "where the images are, if they have moved since `embed`"
# As many clusters as "auto" can choose, which still fit on one screen.
_MOST_LISTED = 20


def add_head_flags(parser: ArgumentParser, head: str) -> None:
    parser.add_argument("--model", help="the features' export; by default where `embed` found it")
    parser.add_argument("--export-dir", metavar="DIR", help=f"export it with {head} on top")


def head_lines(found: dict[str, Any]) -> list[str]:
    return [f"Export, for `predict`: {found['export']}"] if "export" in found else []


def cluster_lines(found: dict[str, Any], clusters: str, out: Path) -> list[str]:
    kept, labels = len(found["kept"]), counted(found["given_labels"], "label is", "labels are")
    evidence = ", ".join(f"{k}: {score:.2f}" for k, score in found["silhouettes"].items())
    unclear = clusters == "auto" and max(found["silhouettes"].values(), default=1) < 0.25
    return [
        *_size_lines(found),
        *([f"Clusters that keep their earlier numbers and names: {kept}"] * bool(kept)),
        *([f"Silhouette by number of clusters (under 0.25 is weak): {evidence}"] * bool(evidence)),
        *(
            ["The groups run into one another, so choose a number that suits you: --clusters K"]
            * unclear
        ),
        f"Wrote {out / 'clusters.csv'} and {out / 'report.html'}",
        *([f"{labels} kept in {out / 'given-labels.csv'}"] * bool(found["given_labels"])),
    ]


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


def options(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: vars(arguments)[name] for name in names}


def evaluate(parser: ArgumentParser) -> Run:
    """Score features against their labels."""
    parser.add_argument("protocol", help="knn, linear, svm, kmeans or spectral")
    parser.add_argument("features", nargs="+", help=FEATURES_HELP)
    parser.add_argument("--dimensions", type=int, help="use only this many leading dimensions")
    parser.add_argument(
        "--repeats", type=int, help="seeds to average [5 to cluster, 1 to classify]"
    )
    parser.add_argument("--clusters", type=int, help="by default the number of classes")
    parser.add_argument("--resplit", action="store_true", help="classify on a random 6:1 split")
    parser.add_argument("--seed", type=int, default=0)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import evaluate

        names = ("dimensions", "repeats", "clusters", "resplit", "seed")
        found = evaluate(arguments.protocol, arguments.features, **options(arguments, *names))
        scores = ", ".join(
            f"{name} {found[name]:.4f}"
            + (f" ± {found[f'{name}_std']:.4f}" if found["repeats"] > 1 else "")
            for name in ("accuracy", "nmi")
            if name in found
        )
        basis = "{rows:,} rows in {clusters} clusters"
        if "split" in found:
            basis = "{split}: {train_rows:,} and {test_rows:,} rows"
        return found, [f"{arguments.protocol}: {scores} ({basis.format_map(found)})"]

    return run


def cluster(parser: ArgumentParser) -> Run:
    """Group images, and write a table and a report."""
    parser.add_argument("features", nargs="+", help=FEATURES_HELP)
    parser.add_argument("--clusters", default="auto", metavar="K", help="a number, or auto [auto]")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument("--method", help="consensus, kmeans or spectral [consensus]")
    parser.add_argument("--labels", help=f"{LABELS_HELP}, to name the clusters and to go on from")
    add_table_columns(parser)
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument(
        "--previous", metavar="DIR", default=True, help="whose numbers and names to keep [--out]"
    )
    earlier.add_argument(
        "--renumber", dest="previous", action="store_false", help="keep no number or name"
    )
    parser.add_argument("--data", help=MOVED_HELP)
    add_head_flags(parser, "the clusters")
    parser.add_argument("--seed", type=int, default=0)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import cluster

        names = ("out", "clusters", "method", "labels", "previous", "data", "model", "export_dir")
        found = cluster(arguments.features, **options(arguments, *names, *TABLE_COLUMNS, "seed"))
        lines = cluster_lines(found, arguments.clusters, arguments.out)
        return found, [*lines, *head_lines(found)]

    return run


def assign(parser: ArgumentParser) -> Run:
    """Place new images in saved clusters."""
    parser.add_argument("clusters", help="the folder that `cluster` wrote")
    parser.add_argument("features", nargs="+", help="the new images' features, from the same model")
    parser.add_argument("--out", required=True, help="NAME.csv")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import assign

        found = assign(arguments.clusters, arguments.features, arguments.out)
        return found, [*_size_lines(found), f"Wrote {found['out']}"]

    return run


def search(parser: ArgumentParser) -> Run:
    """Find the stored images nearest to some others."""
    parser.add_argument("features", help=FEATURES_HELP)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image")
    parser.add_argument("--count", type=int, default=10, help="neighbours for each image [10]")
    parser.add_argument("--sheet", type=Path, metavar="NAME.png", help="also draw a contact sheet")
    parser.add_argument("--data", help=MOVED_HELP)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import SearchIndex
        from tf_equivariant.features.source_images import check_contact_sheet, draw_neighbours

        # Two lists in a row are more than argparse can tell apart.
        files = [arguments.features]
        while arguments.model.endswith(".npz") and Path(arguments.model).is_file():
            if len(arguments.images) == 1:
                parser.error("after the feature files, give a model and at least one image")
            files.append(arguments.model)
            arguments.model = arguments.images.pop(0)
        index = SearchIndex(files)
        if arguments.sheet:
            check_contact_sheet(arguments.sheet, index.features, arguments.data, *arguments.images)
        found = index.search(arguments.model, arguments.images, arguments.count)
        if arguments.sheet:
            rows = [[match["row"] for match in matches] for matches in found]
            draw_neighbours(arguments.sheet, index.features, arguments.images, rows, arguments.data)
        results, lines = [], []
        for query, matches in zip(arguments.images, found, strict=True):
            results.append({"query": query, "neighbours": matches})
            lines += [query, *("  {similarity:6.3f}  {id}".format_map(each) for each in matches)]
        return {"results": results}, lines

    return run


VERBS = (evaluate, cluster, assign, search)
