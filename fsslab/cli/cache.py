"""``fsslab cache``: list and delete stored runs and features."""

from datetime import datetime
from typing import Annotated

import typer

from fsslab.errors import InputError

app = typer.Typer(help="List and delete stored runs and features.", no_args_is_help=True, rich_markup_mode=None)

_KEY_PREFIX_LENGTH = 12


@app.command("list")
def list_entries() -> None:
    """Show each entry's kind, key, size, modification time and description."""
    from fsslab.storage.cache_entries import get_cache_directory
    from fsslab.storage.inventory import list_cache_entries

    entries = list_cache_entries()
    for entry in entries:
        print(
            f"{entry.kind:<12} {entry.key[:_KEY_PREFIX_LENGTH]:<{_KEY_PREFIX_LENGTH}} {entry.byte_count / 1e6:>9.1f} MB"
            f"  {datetime.fromtimestamp(entry.modified_at):%Y-%m-%d %H:%M}  {entry.description}".rstrip()
        )
    total_megabytes = sum(entry.byte_count for entry in entries) / 1e6
    print(f"Entries in {get_cache_directory()}: {len(entries)} ({total_megabytes:.1f} MB)")


@app.command("clear")
def clear_entries(
    selectors: Annotated[
        list[str] | None, typer.Argument(help="Kinds or keys, as `fsslab cache list` shows them. By default all.")
    ] = None,
) -> None:
    """Delete entries, including checkpoints and banks that were given no `out`. Other files are left alone."""
    from fsslab.storage.inventory import list_cache_entries, remove_cache_entry

    entries = list_cache_entries()
    selected_entries = set() if selectors else set(entries)
    for selector in selectors or ():
        is_key = len(selector) >= _KEY_PREFIX_LENGTH
        matches = {entry for entry in entries if entry.kind == selector or (is_key and entry.key.startswith(selector))}
        if not matches:
            raise InputError(f"No cache entry has the kind or key {selector!r}. See `fsslab cache list`.")
        selected_entries |= matches
    for entry in selected_entries:
        remove_cache_entry(entry)
    total_megabytes = sum(entry.byte_count for entry in selected_entries) / 1e6
    print(f"Entries deleted: {len(selected_entries)} ({total_megabytes:.1f} MB)")
