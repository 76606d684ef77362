"""Draws the README's table of speeds as speed.png: python docs/pictures/chart.py"""

import re
from pathlib import Path

from matplotlib.figure import Figure

README, PICTURE = Path(__file__).parents[2] / "README.md", Path(__file__).with_name("speed.png")
BAR = 0.38  # of a row's height


def speed_table() -> str:
    """Its columns are the work, the peer, and a ratio such as `2.5x` for each size of model."""
    return re.findall(r"^## Speed$.*?((?:^\|[^\n]*\n)+)", README.read_text("utf-8"), re.MULTILINE | re.DOTALL)[0]


def draw(table: str, file: Path) -> None:
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    figure = Figure((8, 0.8 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for column, size in enumerate(header[2:], 2):
        cells = {
            place + BAR * (sum(map(bool, row[2:column])) - sum(map(bool, row[column + 1 :]))) / 2: row[column]
            for place, row in enumerate(rows)
            if row[column]
        }
        ratios = [float(cell.removesuffix("x")) for cell in cells.values()]
        axes.bar_label(axes.barh(list(cells), ratios, BAR, label=f"{size} model"), list(cells.values()), padding=3)
    axes.axvline(1, color="black", linestyle=":", linewidth=1, label="the peer")
    axes.set_yticks(range(len(rows)), [f"{work}\nagainst {peer}" for work, peer, *_ in rows])
    axes.set(xlabel="Times faster, on two CPU cores", ylim=(len(rows) - 0.5, -0.5), xmargin=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100, metadata={"Description": table})  # by which a test knows that it is up to date


if __name__ == "__main__":
    draw(speed_table(), PICTURE)
