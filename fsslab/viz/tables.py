"""Tables for people and for spreadsheets."""

import math
from collections.abc import Sequence

import pandas as pd

from fsslab.studies import Finding

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}
    | {"±": r"$\pm$", "−": "$-$", "ρ": r"$\rho$", "²": "$^2$", "₂": "$_2$"}
)


def comparison(summary: pd.DataFrame, baseline: str | None = None) -> pd.DataFrame:
    """``studies.summarise``'s rows as text, with a row for each method and domain."""

    def text(value: str, margin: str, sign: str = "") -> list[str]:
        pairs = zip(summary[value], summary[margin], strict=True)
        return ["" if pd.isna(v) else f"{v:{sign}.1f}" + ("" if pd.isna(m) else f" ± {m:.1f}") for v, m in pairs]

    columns = {"episodes": summary["episodes"].tolist()}
    if "fb_iou" in summary:
        columns |= {"mIoU": text("score", "margin"), "FB-IoU": text("fb_iou", "fb_iou_margin")}
    else:
        columns["accuracy"] = text("score", "margin")
    if "gain" in summary:
        columns[f"over {baseline or 'baseline'}"] = text("gain", "gain_margin", "+")
        columns["p"] = ["" if pd.isna(p) else f"{p:.3f}" if p >= 0.001 else "<0.001" for p in summary["p"]]
    if "backbone" in summary:
        choices = zip(summary["backbone"], summary["backbone_share"], strict=True)
        columns["usual backbone"] = ["" if pd.isna(name) else f"{name} {share:.0f}%" for name, share in choices]
    if "lr" in summary:
        columns["lr"] = ["" if pd.isna(rate) else f"{rate:g}" for rate in summary["lr"]]
    table = pd.DataFrame(columns, index=pd.MultiIndex.from_frame(summary[["domain", "method"]]))
    return table.loc[list(summary["domain"].unique())]


def wide(table: pd.DataFrame, axes: Sequence[str] = ()) -> pd.DataFrame:
    """A finding's table as text, with a column for each domain. Published values keep their printed digits."""
    if "margin" in table:
        digits = table.groupby("measure")["margin"].transform(lambda margins: _decimals(margins.median()))
        cells = [effect_text(*cell, sign="") for cell in zip(table["value"], table["margin"], digits, strict=True)]
    else:
        cells = [f"{round(value, 4):g}" for value in table["value"]]
    positions = {name: table[axis].map("{:g}".format) for name, axis in zip(axes, "xy", strict=False) if axis in table}
    keys = ["measure", "variant", *positions]
    cells_by_row = table.assign(cell=cells, **positions).groupby(keys, sort=False)
    rows = {key: dict(zip(own["domain"], own["cell"], strict=True)) for key, own in cells_by_row}
    return pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=keys if positions else None)).fillna("")


def both(finding: Finding) -> pd.DataFrame:
    """Our rows and the paper's, told apart by ``origin``."""
    ours, theirs = finding.table.assign(origin=finding.scale), finding.published.assign(origin="published")
    return pd.concat([ours, theirs], ignore_index=True) if len(theirs) else ours


def latex(finding: Finding) -> str:
    """A ``booktabs`` table of our values above the published ones."""
    sides = {"ours": finding.table, "published": finding.published}
    table = pd.concat({name: wide(side, finding.axes) for name, side in sides.items() if len(side)}).fillna("")
    rows = table.style.format(_escaped).format_index(_escaped).format_index(_escaped, axis=1).hide(names=True)
    caption = _escaped(f"{finding.title} ({finding.source}.) Ours, with 95% intervals: {finding.scale}.")
    return rows.to_latex(hrules=True, caption=caption, multirow_align="naive")


def verdicts(findings: Sequence[Finding]) -> pd.DataFrame:
    """Every claim as text."""
    return pd.DataFrame(
        {
            "source": finding.source,
            "claim": claim.text,
            "effect": claim.what,
            "published": published_text(claim.published),
            "ours": effect_text(claim.effect.value, claim.effect.margin),
            "verdict": claim.verdict,
        }
        for finding in findings
        for claim in finding.claims
    )


def effect_text(value: float, margin: float, decimals: int | None = None, sign: str = "+") -> str:
    """By default with the digits that the margin warrants."""
    decimals = _decimals(margin) if decimals is None else int(decimals)
    return f"{value:{sign}.{decimals}f}".replace("-", "−") + (f" ± {margin:.{decimals}f}" if margin > 0 else "")


def published_text(value: float | None) -> str:
    return "not given" if value is None or math.isnan(value) else f"{value:+.3g}".replace("-", "−")


def _decimals(margin: float) -> int:
    """Two significant digits of a margin under 1, and otherwise one decimal."""
    return min(max(1 - math.floor(math.log10(margin)), 1), 6) if 0 < margin < math.inf else 2


def _escaped(text: object) -> str:
    return str(text).translate(_LATEX)
