"""The verbs that work on feature files."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tf_equivariant.commands.console import MODEL_HELP, Outcome, Run, start_tensorflow

FEATURES_HELP = "an .npz file from `embed`"
_MOVED_HELP = "where the images are, if they have moved since `embed`"


def evaluate(parser: ArgumentParser) -> Run:
    """Score features against their labels."""
    parser.add_argument("protocol", help="knn, linear, svm, kmeans or spectral")
    parser.add_argument("features", help=FEATURES_HELP)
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
        found = evaluate(
            arguments.protocol, arguments.features, **{k: vars(arguments)[k] for k in names}
        )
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
    parser.add_argument("features", help=FEATURES_HELP)
    parser.add_argument("--clusters", default="auto", metavar="K", help="a number, or auto [auto]")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    parser.add_argument(
        "--method", help="kmeans or spectral; by default it is chosen from the features"
    )
    parser.add_argument("--data", help=_MOVED_HELP)
    parser.add_argument("--seed", type=int, default=0)

    def run(arguments: Namespace) -> Outcome:
        start_tensorflow()
        from tf_equivariant import cluster

        options = {name: vars(arguments)[name] for name in ("method", "data", "seed")}
        found = cluster(arguments.features, arguments.out, arguments.clusters, **options)
        evidence = ", ".join(f"{k}: {score:.2f}" for k, score in found["silhouettes"].items())
        unclear = arguments.clusters == "auto" and max(found["silhouettes"].values()) < 0.25
        return found, [
            f"{found['clusters']} clusters of sizes {found['sizes']}; {found['outliers']} outliers",
            f"Silhouette by number of clusters (under 0.25 is weak): {evidence}",
            *(["No number stands out, so choose one that suits you: --clusters K"] * unclear),
            f"Wrote {arguments.out / 'clusters.csv'} and {arguments.out / 'report.html'}",
        ]

    return run


def assign(parser: ArgumentParser) -> Run:
    """Place new images in saved clusters."""
    parser.add_argument("clusters", help="the folder that `cluster` wrote")
    parser.add_argument("features", help="the new images' features, from the same model")
    parser.add_argument("--out", required=True, help="NAME.csv")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import assign

        found = assign(arguments.clusters, arguments.features, arguments.out)
        return found, [
            "Wrote {out}: {sizes} images by cluster; {outliers} outliers".format_map(found)
        ]

    return run


def search(parser: ArgumentParser) -> Run:
    """Find the stored images nearest to some others."""
    parser.add_argument("features", help=FEATURES_HELP)
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("images", nargs="+", metavar="image")
    parser.add_argument("--count", type=int, default=10, help="neighbours for each image [10]")
    parser.add_argument("--sheet", type=Path, metavar="NAME.png", help="also draw a contact sheet")
    parser.add_argument("--data", help=_MOVED_HELP)

    def run(arguments: Namespace) -> Outcome:
        start_tensorflow()
        from tf_equivariant import SearchIndex
        from tf_equivariant.analysis.thumbnails import check_contact_sheet, write_contact_sheet

        index = SearchIndex(arguments.features)
        if arguments.sheet:
            check_contact_sheet(arguments.sheet, index.features, arguments.data, *arguments.images)
        found = index.search(arguments.model, arguments.images, arguments.count)
        if arguments.sheet:
            rows = [[match["row"] for match in matches] for matches in found]
            write_contact_sheet(
                arguments.sheet, index.features, rows, arguments.data, arguments.images
            )
        results, lines = [], []
        for query, matches in zip(arguments.images, found, strict=True):
            results.append({"query": query, "neighbours": matches})
            lines += [query, *("  {similarity:6.3f}  {id}".format_map(each) for each in matches)]
        return {"results": results}, lines

    return run


def duplicates(parser: ArgumentParser) -> Run:
    """List groups of near-duplicates."""
    parser.add_argument("features", help=FEATURES_HELP)
    parser.add_argument("--threshold", type=float, default=0.8, help="the least similarity [0.8]")
    parser.add_argument("--sheet", type=Path, metavar="NAME.png", help="draw the first 50 groups")
    parser.add_argument("--data", help=_MOVED_HELP)

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import SearchIndex
        from tf_equivariant.analysis.thumbnails import check_contact_sheet, write_contact_sheet

        index = SearchIndex(arguments.features)
        if arguments.sheet:
            check_contact_sheet(arguments.sheet, index.features, arguments.data)
        groups, lines = index.duplicates(arguments.threshold), []
        if arguments.sheet and groups:
            start_tensorflow()
            row_of = {name: row for row, name in enumerate(index.features.catalog.ids)}
            rows = [[row_of[name] for name in group[:10]] for group in groups[:50]]
            write_contact_sheet(arguments.sheet, index.features, rows, arguments.data)
        for group in groups:
            lines += [*group, ""]
        return {"groups": groups}, [*lines, f"Groups: {len(groups):,}"]

    return run


VERBS = (evaluate, cluster, assign, search, duplicates)
