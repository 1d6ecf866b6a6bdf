"""Draws the main suite from the CSV of `tests.bench.ladder compare`. Needs matplotlib.

python -m tests.bench.ladder_chart LADDER.csv OUT.png
"""

import argparse

import pandas as pd
from matplotlib.figure import Figure

from tests.bench.ladder import BEST_PEER, TUNED, times_by_case

ENTRANTS = {
    BEST_PEER: ("the best of vLLM's backends that were timed", "#a8b0bb"),
    TUNED: ("moetune", "#1f6feb"),
}


def draw(measured, routing):
    cases = times_by_case(measured).reset_index()
    cases = cases[(cases["suite"] == "main") & (cases["routing"] == routing)]
    layers = list(cases.groupby(["layer", "quant"], sort=False))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    widths = [len(rows) + 0.6 for _, rows in layers]
    panels = figure.subplots(1, len(layers), sharey=True, width_ratios=widths)
    for panel, ((model, quant), rows) in zip(panels, layers, strict=True):
        places = pd.RangeIndex(len(rows))
        for shift, (column, (label, colour)) in zip((-0.2, 0.2), ENTRANTS.items(), strict=True):
            heights = rows[column] / rows["floor"]
            panel.bar(places + shift, heights, 0.4, color=colour, label=label)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(places, rows["token"])
        panel.set_xlim(-0.8, len(rows) - 0.2)
        panel.set_title("\n".join([*model.split(), quant]), fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("time over the hardware floor\n(lower is better)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, frameon=False, loc="outside upper center", ncols=len(ENTRANTS))
    figure.supxlabel("tokens", fontsize=10)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ladder")
    parser.add_argument("out")
    parser.add_argument("--routing", default="uniform")
    arguments = parser.parse_args()
    figure = draw(pd.read_csv(arguments.ladder), arguments.routing)
    figure.savefig(arguments.out, dpi=130, bbox_inches="tight")
