"""Decide what a table's column is, and keep it as numbers."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedgtv.arrays import Array
from fedgtv.data import cells
from fedgtv.data.io.files import name_key
from fedgtv.data.limits import MAX_CATEGORIES
from fedgtv.errors import InputError

MAX_UNASKED_CATEGORIES = 100
FEWEST_NUMBERED = 100  # rows; fewer consecutive numbers may well be a feature
_ID_NAME = re.compile(r"(.* )?id|index|row|unnamed: \d+")


@dataclass(frozen=True)
class Column:
    """A feature. Its cells are floats, NaN where missing: numbers, days, or positions in `levels`."""

    name: str
    kind: str  # "number", "date" or "category"
    levels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notation:
    """What the user said about how cells are written."""

    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """What a table's stacked rows mean."""

    client: str
    target: str
    columns: tuple[Column, ...]
    left_out: tuple[str, ...]
    notation: Notation
    by_time: bool  # each client's rows are in order of time


class NotAFeature(Exception):
    """Why a column that the user did not ask for is left out."""


def read_feature(
    raw: pd.Series, notation: Notation, *, named: bool, categorical: bool
) -> tuple[Column, Array]:
    """The column's description and cells. `named` means that the user listed it among the features."""
    name = str(raw.name)
    raw = cells.without(raw, notation.missing)
    if categorical or isinstance(raw.dtype, pd.CategoricalDtype):
        return _categories(raw, named or categorical)
    if cells.holds_dates(raw):
        if not named:
            raise NotAFeature("it holds dates; list it in features to use it as a number of days")
        return Column(name, "date"), cells.to_days(raw, notation.day_first)
    values = _numbers(raw, notation, "; correct it, or list the cell in missing or the column in categorical")
    if values is None:
        return _categories(raw, named)
    if not named and _looks_like_id(raw, values):
        raise NotAFeature("it looks like an id or a code; list it in features or categorical to use it")
    return Column(name, "number"), values


def _looks_like_id(raw: pd.Series, values: Array) -> bool:
    if _ID_NAME.fullmatch(name_key(raw.name)):
        return bool(np.all(values == np.round(values)))
    counts_rows = (
        len(values) >= FEWEST_NUMBERED and values[0] % 1 == 0 and np.all(np.diff(np.sort(values)) == 1)
    )
    return bool(counts_rows) or _has_leading_zeros(cells.sample_of(raw))


def _numbers(raw: pd.Series, notation: Notation, advice: str) -> Array | None:
    """The column's values, or None for text. Where most cells are numbers, the others are mistakes."""
    if cells.holds_only_text(raw):
        return None
    values, unreadable = cells.parse_numbers(raw, notation.decimal)
    if unreadable.sum() > np.count_nonzero(~np.isnan(values)):
        return None
    return cells.check_numbers(raw, values, unreadable, advice)


def _categories(raw: pd.Series, asked: bool) -> tuple[Column, Array]:
    text = cells.to_text(raw)
    codes, levels = pd.factorize(text.mask(text == ""))
    filled = np.count_nonzero(codes >= 0)
    if not asked and (len(levels) > MAX_UNASKED_CATEGORIES or len(levels) > max(5, 0.8 * filled)):
        raise NotAFeature(f"its {len(levels):,} different texts look like ids or free text")
    if len(levels) > MAX_CATEGORIES:
        raise InputError(
            f"column {raw.name!r} has {len(levels):,} categories; the limit is {MAX_CATEGORIES:,}, "
            "so merge some or leave it out of features"
        )
    return Column(str(raw.name), "category", tuple(levels)), np.where(codes < 0, np.nan, codes)


def read_target(raw: pd.Series, notation: Notation, task: str | None) -> tuple[Array, Array]:
    """(which rows have a target, their targets) as floats, integers, booleans or text."""
    raw = cells.without(raw, notation.missing)
    if isinstance(raw.dtype, pd.CategoricalDtype):
        raw = raw.astype(object)
    present = raw.notna().to_numpy()
    typed = raw if raw.dtype == "str" else raw[present].infer_objects()
    if typed.dtype.kind in "biu":
        return present, typed.to_numpy(dtype=bool if typed.dtype.kind == "b" else np.int64)
    if cells.holds_dates(raw) and task != "classification":
        raise InputError(f"the target {raw.name!r} holds dates; turn them into numbers")
    values: Array | None = None
    if task == "regression":
        values = cells.to_numbers(raw, notation.decimal)
    elif raw.dtype.kind == "f" or (task is None and not _has_leading_zeros(raw)):
        values = _numbers(raw, notation, "; correct it, list it in missing, or set task")
    if values is None:
        return _labels(raw)
    present = ~np.isnan(values)
    values = values[present]
    whole = raw.dtype.kind != "f" and np.all((values == np.round(values)) & (np.abs(values) < 2**53))
    return present, values.astype(np.int64) if whole else values


def _has_leading_zeros(raw: pd.Series) -> bool:
    return raw.dtype.kind == "O" and bool(cells.to_text(raw).str.fullmatch("0[0-9]+").any())


def _labels(raw: pd.Series) -> tuple[Array, Array]:
    """Class labels as typed, or as integers where that loses nothing."""
    codes, texts = cells.distinct_text(raw)
    known = ~texts.str.lower().isin(cells.NO_VALUE)
    if known.any() and texts[known].str.fullmatch("(0|-?[1-9][0-9]{0,17})([.]0)?").all():
        present = known.to_numpy()[codes]
        return present, texts.where(known, "0").str.removesuffix(".0").to_numpy(dtype=np.int64)[
            codes[present]
        ]
    present = (texts != "").to_numpy()[codes]
    return present, texts.to_numpy(dtype=object)[codes[present]]


def read_attribute(raw: pd.Series, notation: Notation) -> pd.Series:
    """A client-level column as numbers if all of it is numbers, else as text; NaN where missing."""
    raw = cells.without(raw, notation.missing)
    if raw.dtype.kind in "biufM":
        return raw
    values, unreadable = cells.parse_numbers(raw, notation.decimal)
    if unreadable.any() or _has_leading_zeros(raw):
        text = cells.to_text(raw)
        return text.mask(text == "")
    return pd.Series(cells.check_numbers(raw, values, unreadable), raw.index, name=raw.name)
