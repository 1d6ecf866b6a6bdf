// The columns that several tables share.

import { html, trait } from "./dom.js";
import * as format from "./format.js";

export const shapeColumns = [
  {
    title: "Layer",
    kind: "wide",
    cell: (row) => [format.layerTitle(row), " ", format.layerTraits(row).map((t) => trait(t))],
  },
  { title: "Tokens", kind: "number", cell: (row) => format.count(row.token) },
  { title: "Device", kind: "name", cell: format.deviceOf },
];

/** `winnerOf` gives an item's winner, if it has one. */
export function gainColumn(title, winnerOf) {
  const cell = (item) => {
    const { gain, before_name: before, noise } = winnerOf(item) ?? {};
    const about = before && `Over ${before}. Noise: ${format.percent(noise)}`;
    return html("span", { class: format.tone(gain), title: about }, format.times(gain));
  };
  return { title, kind: "number gain", cell };
}
