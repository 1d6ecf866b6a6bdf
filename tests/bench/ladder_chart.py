"""Draws the CSV of `tests.bench.ladder compare`. Needs matplotlib.

python -m tests.bench.ladder_chart LADDER.csv OUT.png
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure

ENTRANTS = {"peer_us": ("vLLM as shipped", "#a8b0bb"), "us": ("moetune", "#1f6feb")}


def draw(cases):
    layers = list(cases.groupby(["model", "quant"], sort=False))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    widths = [len(rows) + 0.6 for _, rows in layers]
    panels = figure.subplots(1, len(layers), sharey=True, width_ratios=widths)
    for panel, ((model, quant), rows) in zip(panels, layers, strict=True):
        places = pd.RangeIndex(len(rows))
        for shift, (column, (label, colour)) in zip((-0.2, 0.2), ENTRANTS.items(), strict=True):
            heights = rows[column] / rows["floor_us"]
            panel.bar(places + shift, heights, 0.4, color=colour, label=label)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(places, rows["token"])
        panel.set_xlim(-0.8, len(rows) - 0.2)
        panel.set_title("\n".join([*model.split(), quant]), fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("time over the hardware floor\n(lower is better)")
    panels[0].legend(frameon=False, loc="upper left")
    figure.supxlabel("tokens", fontsize=10)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ladder")
    parser.add_argument("out")
    arguments = parser.parse_args()
    draw(pd.read_csv(arguments.ladder)).savefig(arguments.out, dpi=130, bbox_inches="tight")
