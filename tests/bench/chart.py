"""The bar chart of docs/performance.md."""

from html import escape

LEFT, WIDTH, TOP, BAR, GAP = 130, 480, 44, 11, 9
COLOURS = {"cold": "#2b6cb0", "warm": "#dd8a2b"}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def draw(ratios: dict[str, dict[str, float]]) -> str:
    """Takes each conversion's speed over a copy's, by cache and case. Returns SVG."""
    names = list(next(iter(ratios.values())))
    unit = WIDTH / max(1.0, *(ratio for cases in ratios.values() for ratio in cases.values()))
    pitch = BAR * len(ratios) + GAP
    bottom = TOP + pitch * len(names)
    parts = [text(LEFT, 16, "Bytes per second, over those of the faster of cp and dd")]
    for series, (cache, cases) in enumerate(ratios.items()):
        colour = COLOURS[cache]
        parts.append(text(LEFT + 90 * series, 32, f"{cache} cache", colour=colour))
        for row, name in enumerate(names):
            y, length = TOP + pitch * row + BAR * series, unit * cases[name]
            size = f'width="{length:.0f}" height="{BAR - 1}"'
            parts.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{colour}"/>')
            parts.append(text(LEFT + length + 4, y + BAR - 2, f"{cases[name]:.2f}"))
    for row, name in enumerate(names):
        parts.append(text(LEFT - 6, TOP + pitch * (row + 0.5), name, "end"))
    parts.append(f'<path d="M{LEFT + unit:.0f} {TOP - 4}V{bottom}" stroke="#222"/>')
    parts.append(text(LEFT + unit, bottom + 12, "a copy", "middle"))
    size = f'width="{LEFT + WIDTH + 40}" height="{bottom + 20}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
