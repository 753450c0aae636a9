"""The `duplicates` verb."""

from argparse import ArgumentParser, Namespace

from tf_equivariant.commands.console import Outcome, Run
from tf_equivariant.commands.feature_verbs import FEATURES_HELP, MOVED_HELP, options


def duplicates(parser: ArgumentParser) -> Run:
    """Find copies of images, also rotated, mirrored, cropped or shrunken ones."""
    parser.add_argument("features", nargs="+", help=FEATURES_HELP)
    parser.add_argument(
        "--against", nargs="+", metavar="G.npz", help="find only copies of this set's images"
    )
    parser.add_argument("--out", metavar="NAME.csv", help="also write a table")
    parser.add_argument("--sheet", metavar="NAME.png", help="draw the first 50 groups")
    parser.add_argument("--data", help=MOVED_HELP)
    parser.add_argument("--against-data", help="likewise, for --against")

    def run(arguments: Namespace) -> Outcome:
        from tf_equivariant import duplicates

        names = ("out", "against", "sheet", "data", "against_data")
        found = duplicates(arguments.features, **options(arguments, *names))
        if "leaks" in found:
            lines = ["{id}  is a copy of  {against}".format_map(leak) for leak in found["leaks"]]
            lines.append(f"Images with a copy in the other set: {len(lines):,}")
        else:
            lines = [line for group in found["groups"] for line in (*group, "")]
            best = "; the first of each is the one to keep" * bool(found["keep"])
            lines.append(f"Groups: {len(found['groups']):,}{best}")
        if blank := found["blank"]:
            lines.append(f"Blank images, which are in no group: {len(blank):,}, such as {blank[0]}")
        return found, lines

    return run


VERBS = (duplicates,)
