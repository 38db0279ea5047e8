"""Tables and lists: read as spreadsheets and editors save them, and written so that those can open them."""

__lazy_modules__ = ["pandas"]

import csv
import pickle
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fsslab.errors import InputError
from fsslab.storage import PathLike, write_text

_DAMAGE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    pickle.PickleError,
    zlib.error,
)


@contextmanager
def reading(
    path: Path, remedy: str = "Download and unpack it again.", also: type[Exception] = OSError
) -> Iterator[None]:
    """Blame ``path`` for whatever goes wrong while it is parsed. ``also`` is the parser's own error."""
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, also) as error:
        raise InputError(f"Cannot read {path} ({type(error).__name__}: {error}). {remedy}") from error


def read_lines(path: Path) -> list[str]:
    """The non-empty lines of a text file, stripped."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def caseless(name: str) -> str:
    """And with accents in one form, since macOS writes each as a character of its own."""
    return unicodedata.normalize("NFKC", name).casefold()


def folded(name: str) -> str:
    """Without what varies as a name is typed."""
    return caseless(name).strip().removesuffix(".")


def read_names(path: Path) -> set[str]:
    """A list with one name a line, ``folded``. A spreadsheet's quotes and further cells are dropped."""
    return {folded(re.split("[,;\t]", line)[0].strip('"')) for line in read_lines(path)}


def read_table(path: Path, *columns: str) -> list[dict[str, str]]:
    """The rows under the first line that names ``columns``, keyed in lower case. Every cell is text."""
    lines = read_lines(path)
    for start, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))]
            if set(columns) <= set(header):
                cells = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
                rows = [dict(zip(header, map(str.strip, row), strict=False)) for row in cells]
                return [_complete(row, columns, path) for row in rows if any(row.values())]
    raise InputError(f"{path} has no header with the columns {', '.join(columns)}. Add one.")


def csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula is written behind an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    return table.map(inert).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: PathLike) -> None:
    write_text(path, csv_text(table))


def _complete(row: dict[str, str], columns: tuple[str, ...], path: Path) -> dict[str, str]:
    if missing := [column for column in columns if not row.get(column)]:
        raise InputError(f"In {path}, the row {list(row.values())} has no {missing[0]}. Fill it in or remove it.")
    return row
