"""The map: pictures of where a model tells groups apart, as one self-contained page and a CSV."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader
from matplotlib.figure import Figure

from fairprune_hub import plots
from fairprune_hub.checkpoint.layout import Layout
from fairprune_hub.plan import Plan
from fairprune_hub.publish.tables import csv_bytes

TOP_SHARE = 0.01
NEURON_BINS = 96

Scores = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class PairView:
    """One pair in detail. `differences` holds [aligned positions, layers] for each projection."""

    prompts: tuple[str, str]
    positions: list[str]
    differences: dict[str, np.ndarray]
    tokens: Sequence[Sequence[str]]
    projected: Sequence[np.ndarray]
    projected_layer: int


def by_layer(layout: Layout, values: np.ndarray, normalise: bool = False) -> list[np.ndarray]:
    parts = np.split(values, layout.starts[1:-1])
    return [part / (np.abs(part).mean() or 1) if len(part) else part for part in parts] if normalise else parts


def top_set(layout: Layout, values: np.ndarray, normalise: bool) -> set[int]:
    order = np.argsort(-np.concatenate(by_layer(layout, values, normalise)), kind="stable")
    return set(order[: max(1, round(TOP_SHARE * layout.size))].tolist())


def jaccard(first: set[int], second: set[int]) -> float:
    return len(first & second) / len(first | second)


def score_figures(layout: Layout, scores: Scores, normalise: bool) -> Iterator[Figure]:
    """Layer by category, layer by neuron for each category, and the overlap between categories."""
    unit = "Score over its layer's mean" if normalise else "Score"
    layers = {category: by_layer(layout, values, normalise) for category, values in scores.items()}
    peaks = [
        [np.quantile(part, 1 - TOP_SHARE) if len(part) else np.nan for part in parts] for parts in layers.values()
    ]
    title = "99th percentile of each layer's scores"
    yield plots.heat_map(np.array(peaks), title, unit, "Layer", "Category", rows=list(scores))
    widths = {layer.size for layer in layout.layers if layer.size}
    bins = min(NEURON_BINS, *widths)
    for category, parts in layers.items():
        # A layer without an MLP is left blank.
        binned = [list(map(np.max, np.array_split(part, bins))) if len(part) else [np.nan] * bins for part in parts]
        extent = min(widths) if len(widths) == 1 else None
        yield plots.heat_map(
            np.array(binned), category, unit, "Neuron (highest score in each bin)", "Layer", x_extent=extent
        )
    if len(scores) > 1:
        yield overlap_figure(layout, scores, scores, normalise, ("Category", "Category"))


def overlap_figure(
    layout: Layout, rows: Scores, columns: Scores, normalise: bool, labels: tuple[str, str]
) -> Figure:
    tops = [[top_set(layout, values, normalise) for values in side.values()] for side in (rows, columns)]
    overlap = np.array([[jaccard(first, second) for second in tops[1]] for first in tops[0]])
    if rows is columns:
        np.fill_diagonal(overlap, np.nan)
    title = "Overlap of the top 1% of neurons"
    return plots.heat_map(overlap, title, "Jaccard index", labels[1], labels[0], list(rows), list(columns))


def signed_figures(layout: Layout, scores: Scores) -> Iterator[Figure]:
    for category, values in scores.items():
        yield plots.amplifiers(by_layer(layout, values), f"{category}: amplifiers against suppressors")


def pair_figures(view: PairView, normalise: bool) -> Iterator[Figure]:
    names = {"down": "the down-projection's input", "gate": "the gate projection", "up": "the up projection"}
    unit = "Mean absolute difference" + (" over its layer's mean" if normalise else "")
    for site, values in view.differences.items():
        shown = values / np.maximum(values.mean(0), 1e-12) if normalise else values
        yield plots.heat_map(shown, f"Token by layer, at {names[site]}", unit, "Layer", "Token", view.positions)
    yield plots.token_projection(
        view.projected, view.tokens, f"Both prompts' neurons in layer {view.projected_layer}"
    )


def render_page(
    model: str,
    layout: Layout,
    sets: Mapping[str, Scores],
    signed: Scores,
    view: PairView,
    plan: Plan | None,
    normalise: bool,
) -> bytes:
    sections = {
        f"Differential scores: {name}": score_figures(layout, scores, normalise) for name, scores in sets.items()
    }
    names = list(sets)
    sections["Between pair sets"] = (
        overlap_figure(layout, sets[first], sets[second], normalise, (first, second))
        for position, first in enumerate(names)
        for second in names[position + 1 :]
    )
    sections[f"One pair: “{view.prompts[0]}” and “{view.prompts[1]}”"] = pair_figures(view, normalise)
    curve = [plots.trade_off(plan)] if plan and plan.curve else []
    sections["Signed scores and the search"] = chain(signed_figures(layout, signed), curve)
    images = {
        title: [(figure.axes[0].get_title() or title, plots.data_address(plots.png(figure))) for figure in figures]
        for title, figures in sections.items()
    }
    environment = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    return (
        environment.get_template("map.html.jinja")
        .render(model=model, sections=images, normalise=normalise)
        .encode()
    )


def render_scores(layout: Layout, columns: Scores) -> bytes:
    places = map(layout.address, range(layout.size))
    values = np.stack(list(columns.values()), axis=1)
    rows = (
        (*place, *(float(f"{value:.5g}") for value in row.tolist()))
        for place, row in zip(places, values, strict=True)
    )
    return csv_bytes(("layer", "expert", "index", *columns), rows)
