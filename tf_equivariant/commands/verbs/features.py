"""The verbs that compute features, and that search, deduplicate and cluster them."""

import shlex
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import tf_equivariant
from tf_equivariant.commands import flags
from tf_equivariant.commands.console import Outcome, head_export_lines, skipped_note
from tf_equivariant.commands.flags import argument, verb
from tf_equivariant.core.errors import UserError, counted

# The clusters that are listed, which fit on one screen.
_MOST_LISTED = 20


@verb(
    flags.model_and_data("split", *flags.LABEL_SETTINGS),
    argument("--out", "FILE", "the features, as NAME.npz, NAME.csv or NAME.parquet", required=True),
    argument("--projector", "DIR", "also write files for TensorBoard's projector"),
    argument(
        "--shard",
        "K/N",
        "embed only the Kth of N parts; auto takes this task's, under TF_CONFIG or srun",
        default="auto",
    ),
    argument("--precision", "TYPE", "float32 or bfloat16", default="float32"),
    flags.TIMEOUT,
)
def embed(model: str, timeout: float, **given: Any) -> Outcome:
    """Compute a feature vector for each image."""
    from tf_equivariant.exports.model import loaded

    done = tf_equivariant.embed(loaded(model, timeout), **given)
    shape = f"{done['images']:,} × {done['dimensions']:,}"
    return done, [f"Wrote {shape} features to {done['out']}{skipped_note(done)}"]


@verb(
    argument("features", "FEATURES", flags.FEATURES_HELP),
    argument("model", "MODEL", flags.MODEL_HELP),
    argument("images", "IMAGE", "a query image, or a region's id; or several", nargs="+"),
    argument("--count", "N", "neighbours for each query", type=int, default=10),
    argument("--sheet", "NAME.png", "also draw a contact sheet", type=Path),
    flags.MOVED_DATA,
)
def search(
    features: str, model: str, images: list[str], count: int, sheet: Path | None, data: str
) -> Outcome:
    """Find the embedded images that are most like a query image."""
    from tf_equivariant.features.source_images import check_contact_sheet, draw_neighbours

    # argparse cannot tell where the list of feature files ends, so it was told to expect one.
    files = [features]
    while model.endswith(".npz") and Path(model).is_file():
        if len(images) == 1:
            raise UserError("after the feature files, give a model and at least one image")
        files.append(model)
        model = images.pop(0)
    index = tf_equivariant.SearchIndex(files)
    if sheet:
        check_contact_sheet(sheet, index.features, data, *images)
    found = index.search(model, images, count)
    if sheet:
        rows = [[match["row"] for match in matches] for matches in found]
        draw_neighbours(sheet, index.features, images, rows, data)
    results, lines = [], []
    for query, matches in zip(images, found, strict=True):
        results.append({"query": query, "neighbours": matches})
        lines += [query, *("  {similarity:6.3f}  {id}".format_map(each) for each in matches)]
    return {"results": results}, lines


@verb(
    flags.FEATURES,
    argument("--against", "FEATURES", "find only copies of this set's images", nargs="+"),
    argument("--out", "NAME.csv", "also write a table"),
    argument("--sheet", "NAME.png", "draw the first 50 groups"),
    flags.MOVED_DATA,
    argument("--against-data", "DATA", "the same, for the images of --against"),
)
def duplicates(**given: Any) -> Outcome:
    """Find copies, even if rotated, mirrored, cropped or resized."""
    found = tf_equivariant.duplicates(**given)
    if "leaks" in found:
        lines = ["{id}  is a copy of  {against}".format_map(leak) for leak in found["leaks"]]
        lines.append(f"Images with a copy in the other set: {len(lines):,}")
    else:
        lines = [line for group in found["groups"] for line in (*group, "")]
        advice = "; the first of each is the one to keep" if found["keep"] else ""
        lines.append(f"Groups: {len(found['groups']):,}{advice}")
    if blank := found["blank"]:
        lines.append(f"Blank images, which are in no group: {len(blank):,}, such as {blank[0]}")
    return found, lines


def _numbering(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    text = "earlier results, whose cluster numbers and names are kept; by default those in --out"
    add("--previous", default=True, metavar="DIR", help=text)
    add("--renumber", dest="previous", action="store_false", help="keep no earlier number or name")


@verb(
    flags.FEATURES,
    argument("--out", "DIR", "a folder for the results", type=Path, required=True),
    flags.CLUSTER_COUNT,
    argument("--method", "METHOD", "consensus, diffusion, kmeans or spectral; by default chosen"),
    flags.label_table(", which names the clusters and is shown in the report"),
    flags.METADATA,
    _numbering,
    flags.MOVED_DATA,
    flags.head_export("the clusters"),
    flags.SEED,
)
def cluster(**given: Any) -> Outcome:
    """Cluster images, and write a table and an HTML report."""
    found = tf_equivariant.cluster(**given)
    lines = cluster_lines(found, given["out"])
    return found, [*lines, *head_export_lines(found), label_line(given["out"])]


@verb(
    argument("clusters", "DIR", "the folder that `cluster` wrote"),
    argument("features", "FEATURES", "the new images' features, from the same model", nargs="+"),
    flags.OUT_TABLE,
)
def assign(**given: Any) -> Outcome:
    """Place new images in saved clusters."""
    found = tf_equivariant.assign(**given)
    return found, [*_size_lines(found), f"Wrote {found['out']}"]


def cluster_lines(found: dict[str, Any], out: Path) -> list[str]:
    lines = _size_lines(found)
    if found["kept"]:
        lines.append(f"Clusters that keep their earlier numbers and names: {len(found['kept'])}")
    if reason := found["count_reason"]:
        lines.append(f"Made {found['clusters']} clusters, since {reason}.")
        lines.append("For another number, give --clusters K.")
    if batches := found["batches"]:
        example = "cluster {cluster}, of which {share:.0%} has the {column} {value}"
        lines.append(
            f"Clusters that may be one batch, and not one kind: {len(batches)}, such as "
            + example.format_map(batches[0])
        )
    lines.append(f"Wrote {out / 'clusters.csv'} and {out / 'report.html'}")
    if found["given_labels"]:
        labels = counted(found["given_labels"], "label is", "labels are")
        lines.append(f"{labels} kept in {out / 'given-labels.csv'}")
    return lines


def label_line(out: Path) -> str:
    return f"To look at the clusters and label them: tf-equivariant label {shlex.quote(str(out))}"


def _size_lines(found: dict[str, Any]) -> list[str]:
    """Returns the totals, and then a line for each cluster that has images."""
    sizes = {number: size for number, size in enumerate(found["sizes"]) if size}
    noun = "region" if found["regions"] else "image"
    lines = [
        f"{counted(sum(sizes.values()), noun)} in {counted(len(sizes), 'cluster')}; "
        f"{counted(found['outliers'], 'outlier')}"
    ]
    for number, size in list(sizes.items())[:_MOST_LISTED]:
        name = f" ({found['names'][number]})" if found["names"][number] else ""
        lines.append(f"  Cluster {number}{name}: {counted(size, noun)}")
    if len(sizes) > _MOST_LISTED:
        lines.append(f"  and {counted(len(sizes) - _MOST_LISTED, 'more cluster')}")
    if found["regions"]:
        lines.append("The frames with the most novel regions:")
        lines += [f"  {score:5.2f}  {name}" for name, score in found["most_novel"].items()]
    return lines
