"""Times the labelling application on a large synthetic set, in Chromium, and weighs its server.

It measures twice: with a few labels, and with nearly every image labelled, when `labels.csv` and
the classifier's work are largest. The browser shares the machine. Run nothing else meanwhile.
"""

import io
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from benchmarks.processes import run_module
from benchmarks.tables import markdown
from tf_equivariant.commands.console import Parser, console
from tf_equivariant.core.storage import write_arrays
from tf_equivariant.data.csv_files import write_csv
from tf_equivariant.data.dataset import Catalog
from tf_equivariant.labelling.store import LabelStore

CLASSES, WIDTH, FILES_PER_FOLDER, LABELS_TIMED = 100, 256, 1_000, 20
# Presses a number key, and returns the milliseconds until it is saved and until predictions follow.
PRESS_A_KEY = """async () => {
    const until = (test) => new Promise((done) => {
        const look = () => (test() ? done(performance.now() - start) : setTimeout(look, 2));
        look();
    });
    const fetches = () => performance.getEntriesByType("resource").filter(
        (each) => each.name.includes("/predictions"));
    const hasFollowed = () => fetches().length && document.body.dataset.fitting === "false";
    performance.clearResourceTimings();
    const start = performance.now();
    document.dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
    const saved = await until(() => document.getElementById("saving").textContent === "Saved");
    return [saved, await until(hasFollowed)];
}"""


def write_set(folder: Path, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Writes images, their features, metadata and clusters; returns their ids and classes."""
    random = np.random.default_rng(0)
    classes = random.integers(CLASSES, size=count)
    ids = np.array([f"plate-{n // FILES_PER_FOLDER:03}/cell-{n:07}.jpg" for n in range(count)])
    files = []
    for _ in range(CLASSES):
        picture = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        picture.resize((96, 96)).save(buffer := io.BytesIO(), "JPEG")
        files.append(buffer.getvalue())
    for name, number in zip(ids, classes, strict=True):
        (path := folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number])
    centres = random.standard_normal((CLASSES, WIDTH), np.float32)
    features = centres[classes] + 2 * random.standard_normal((count, WIDTH), np.float32)
    write_arrays(folder / "features.npz", {"features": features, "ids": ids})
    columns: dict[str, Any] = {
        "plate": [name[:9] for name in ids],
        "depth": random.integers(500, size=count),
    }
    write_csv(folder / "metadata.csv", {"id": ids, **columns})
    places = "--data", folder / "images", "--metadata", folder / "metadata.csv"
    run_module(
        "tf_equivariant", "cluster", folder / "features.npz", "--out", folder / "out", *places
    )
    return ids, classes


def measure(page: Page, folder: Path) -> list[str]:
    command = [sys.executable, "-m", "tf_equivariant", "label", str(folder), "--no-browser"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(iter(server.stdout or [])).split()[-1]
            started = time.perf_counter()
            page.goto(url)
            page.wait_for_selector("body[aria-busy=false]")
            page.locator(".tile img").nth(11).evaluate("picture => picture.decode()")
            usable = time.perf_counter() - started
            page.wait_for_selector("body[data-fitting=false]", timeout=120_000)
            page.keyboard.press("ArrowRight")
            saved, followed = zip(
                *(page.evaluate(PRESS_A_KEY) for _ in range(LABELS_TIMED)), strict=True
            )
            megabytes = _peak_megabytes(server.pid)
        finally:
            server.terminate()

    def spread(times: Any, unit: float, digits: int) -> str:
        return f"{statistics.median(times) / unit:.{digits}f} ({max(times) / unit:.{digits}f})"

    opening = f"{started - began:.1f}", f"{usable:.1f}"
    return [*opening, spread(saved, 1, 0), spread(followed, 1_000, 1), f"{megabytes:,.0f}"]


def _peak_megabytes(pid: int) -> float:
    """Returns the most that a process has held on Linux, and elsewhere what it holds now."""
    if (status := Path(f"/proc/{pid}/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1_024
    return psutil.Process(pid).memory_info().rss / 2**20


def main() -> None:
    parser = Parser("python -m benchmarks.labelling_speed", description=__doc__)
    parser.add_argument("--images", type=int, default=200_000)
    count, lines = parser.parse_args().images, []
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        ids, classes = write_set(folder := Path(name), count)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for labelled in 5 * CLASSES, count * 95 // 100:
            labels = [f"class {number}" for number in classes[:labelled]]
            write_csv(folder / "out" / "labels.csv", {"id": ids[:labelled], "label": labels})
            # The table is taken in at the first start, which is not one that is timed.
            with LabelStore(folder / "out", Catalog(ids.astype(object)), None).locked():
                pass
            lines.append([f"{labelled:,}", *measure(browser.new_page(), folder / "out")])
    headings = ["Labels", "The server starts, s", "The page is usable, s", "A label is saved, ms"]
    print("A time in brackets is the longest, beside the median.\n")
    print(markdown([*headings, "Predictions follow, s", "The server's peak, MB"], lines))


if __name__ == "__main__":
    with console():
        main()
