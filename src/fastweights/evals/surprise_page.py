"""A text side by side with itself, coloured once for each series of values. The page has no scripts."""

from html import escape

import numpy as np

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 15px/1.5 system-ui, sans-serif; margin: 1.5em; color: #111; background: #fff; }}
h1 {{ font-size: 1.1em; }}
main {{ display: flex; gap: 2em; }}
section {{ flex: 1; min-width: 0; }}
h2 {{ position: sticky; top: 0; margin: 0; padding: .5em 0; font-size: 1em; background: #fff; }}
small {{ display: block; font-weight: normal; color: #555; }}
p {{ white-space: pre-wrap; overflow-wrap: anywhere; }}
span {{ background: hsl(var(--hue) 90% 62% / var(--a)); }}
</style>
<h1>{title}</h1>
<main>
{columns}
</main>
</html>
"""
_HUES = (15, 205, 130)
_FULL_COLOUR = 0.99  # The quantile that it stands for, so that one outlier does not bleach the rest.


def surprise_page(title: str, pieces: list[str], values: dict[str, np.ndarray]) -> str:
    """`pieces` are the tokens' texts, and each of `values` has a number for each."""
    columns = (
        _column(name, pieces, series, hue) for (name, series), hue in zip(values.items(), _HUES, strict=False)
    )
    return _PAGE.format(title=escape(title), columns="\n".join(columns))


def _column(name: str, pieces: list[str], series: np.ndarray, hue: int) -> str:
    low, high = series.min(), np.quantile(series, _FULL_COLOUR)
    high = high if high > low else series.max()
    spans, unshown = [], []
    for text, value in zip(pieces, series, strict=True):
        unshown.append(value)
        if text:  # A character of several tokens shows their mean.
            mean, unshown = np.mean(unshown), []
            share = min(1, (mean - low) / (high - low)) if high > low else 0
            spans.append(f'<span style="--a:{share:.2f}" title="{mean:.3g}">{escape(text)}</span>')
    heading = f"<h2>{name.capitalize()}<small>white is {low:.3g}, and full colour {high:.3g}</small></h2>"
    return f'<section style="--hue:{hue}">{heading}<p>{"".join(spans)}</p></section>'
