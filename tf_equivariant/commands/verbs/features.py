"""The verbs that compute features, and search them for similar images and for copies."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from tf_equivariant.commands.console import Outcome, Run, skipped_note
from tf_equivariant.commands.flags import (
    FEATURES_HELP,
    LABEL_SETTINGS,
    MODEL_HELP,
    add_features,
    add_model_and_data,
    add_moved_data,
    add_timeout,
)


def embed(parser: ArgumentParser) -> Run:
    """Compute a feature vector for each image."""
    add = parser.add_argument
    add_model_and_data(parser, "split", *LABEL_SETTINGS)
    add("--out", required=True, metavar="FILE", help="the features, as NAME.npz or NAME.csv")
    add("--projector", metavar="DIR", help="also write files for TensorBoard's projector")
    add("--shard", metavar="K/N", help="embed only the Kth of N parts, counted from 1")
    add("--precision", default="float32", metavar="TYPE", help="float32 or bfloat16 [float32]")
    add_timeout(parser)

    def run(model: str, timeout: float, **flags: Any) -> Outcome:
        from tf_equivariant import embed
        from tf_equivariant.exports.model import loaded

        done = embed(loaded(model, timeout), **flags)
        shape = f"{done['images']:,} × {done['dimensions']:,}"
        return done, [f"Wrote {shape} features to {done['out']}{skipped_note(done)}"]

    return run


def search(parser: ArgumentParser) -> Run:
    """Find the embedded images that are most like a query image."""
    add = parser.add_argument
    add("features", metavar="FEATURES", help=FEATURES_HELP)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("images", nargs="+", metavar="IMAGE", help="a query image, or several")
    add("--count", type=int, default=10, metavar="N", help="neighbours for each query [10]")
    add("--sheet", type=Path, metavar="NAME.png", help="also draw a contact sheet")
    add_moved_data(parser)

    def run(
        features: str, model: str, images: list[str], count: int, sheet: Path | None, data: str
    ) -> Outcome:
        from tf_equivariant import SearchIndex
        from tf_equivariant.features.source_images import check_contact_sheet, draw_neighbours

        # argparse cannot tell where the list of feature files ends, so it was told to expect one.
        files = [features]
        while model.endswith(".npz") and Path(model).is_file():
            if len(images) == 1:
                parser.error("after the feature files, give a model and at least one image")
            files.append(model)
            model = images.pop(0)
        index = SearchIndex(files)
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

    return run


def duplicates(parser: ArgumentParser) -> Run:
    """Find copies, even if rotated, mirrored, cropped or resized."""
    add = parser.add_argument
    add_features(parser)
    add("--against", nargs="+", metavar="FEATURES", help="find only copies of this set's images")
    add("--out", metavar="NAME.csv", help="also write a table")
    add("--sheet", metavar="NAME.png", help="draw the first 50 groups")
    add_moved_data(parser)
    add("--against-data", metavar="DATA", help="the same, for the images of --against")

    def run(**flags: Any) -> Outcome:
        from tf_equivariant import duplicates

        found = duplicates(**flags)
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

    return run
