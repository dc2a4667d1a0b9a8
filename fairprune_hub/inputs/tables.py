"""Every table that a user brings, from a file or the Hub, read through `datasets`."""

import csv
import gzip
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fairprune_hub.errors import FairpruneError, file_errors, first_line
from fairprune_hub.options import Access
from fairprune_hub.plan import REPO_ID

MAX_BYTES = 256 * 2**20
MAX_ROWS = 200_000
MAX_NESTING = 32
HEADER_SEARCH_LINES = 50
SEPARATORS = ",;\t|"
SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet")

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """Column names are in snake case, empty rows are gone, and `numbers` says where each row was."""

    name: str
    from_hub: bool
    rows: list[Row]
    numbers: list[int]
    headers: dict[str, str]
    """Each column's name as the source spells it."""


class HubDataError(FairpruneError):
    """A data set on the Hub is missing or out of reach."""


def read_table(
    source: str, required: Sequence[str], access: Access, config: str | None = None, split: str | None = None
) -> Table:
    """From the Hub this takes every config and split, unless one is named."""
    path = Path(source).expanduser()
    if path.is_file():
        return _table(path.name, False, _file_rows(path, required), required)
    if path.exists() or _suffix(path) in SUFFIXES or not re.fullmatch(REPO_ID, source):
        raise FairpruneError(
            f"{source!r} is neither a file nor a Hub data set's id. "
            "Give a JSON, JSONL, CSV, TSV or Parquet file, or OWNER/NAME."
        )
    return _table(source, True, (1, _hub_rows(source, access, config, split)), required)


def read_text(path: Path) -> str:
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FairpruneError(
            f"{path.name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')."
        ) from error


def column_name(header: str) -> str:
    """`Prompt 1`, `prompt-1` and `PROMPT1` are all `prompt_1`."""
    name = re.sub(r"[\W_]+", "_", header.strip().lower()).strip("_")
    return re.sub(r"^(prompt|attribute|context|continuation|user)(?=[12]$)", r"\1_", name)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_bytes(path: Path) -> bytes:
    with file_errors(f"read {path.name}"), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        try:
            content = file.read(MAX_BYTES + 1) if path.stat().st_size <= MAX_BYTES else None
        except EOFError as error:
            raise FairpruneError(f"{path.name} is truncated. Fetch it again.") from error
    if content is None or len(content) > MAX_BYTES:
        raise _too_large(path.name)
    return content


def _too_large(name: str) -> FairpruneError:
    return FairpruneError(f"{name} is over the limit of 256 MiB or {MAX_ROWS:,} rows. Use a sample of it.")


@contextmanager
def quiet_datasets() -> Iterator[Any]:
    import datasets

    had_bars, verbosity = datasets.is_progress_bar_enabled(), datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs the errors that it also raises.
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()


def _file_rows(path: Path, required: Sequence[str]) -> tuple[int, list[Row]]:
    """The number of the first row, and the rows."""
    suffix, first = _suffix(path), 1
    if suffix not in SUFFIXES:
        raise FairpruneError(f"{path.name} is not JSON, JSONL, CSV, TSV or Parquet. Save it as one of them.")
    options: dict[str, Any] = {}
    if suffix == ".parquet":
        reader, content = "from_parquet", _read_bytes(path)
    elif not (text := read_text(path)).strip():
        raise FairpruneError(f"{path.name} is empty. It needs rows with {', '.join(required)}.")
    elif suffix in (".json", ".jsonl", ".ndjson"):
        if re.search(rf"(?:[\[{{]\s*(?:\"[^\"]{{0,200}}\"\s*:\s*)?){{{MAX_NESTING}}}", text):
            raise FairpruneError(f"{path.name} is nested over {MAX_NESTING} deep. Give a flat list of rows.")
        reader, content = "from_json", text.strip().encode()
    else:
        skipped, separator, names, body = _find_header(path.name, text, required)
        reader, content, first = "from_csv", body.encode(), skipped + 2
        # The header is read as a row too: it fixes the width, so a longer row is an error.
        options = {"sep": separator, "header": None, "names": names, "na_filter": False}
        options |= {"skip_blank_lines": False, "skipinitialspace": separator != "\t", "chunksize": MAX_ROWS + 2}
    with quiet_datasets() as datasets, tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "table")
        copy.write_bytes(content)
        if options:
            options["features"] = datasets.Features(dict.fromkeys(options["names"], datasets.Value("string")))
        try:
            table = getattr(datasets.Dataset, reader)(str(copy), cache_dir=scratch, **options)
        except Exception as error:  # Each format's parser has its own exception types.
            cause = first_line(error.__cause__ or error).replace(str(copy), path.name)
            hint = "Quote any cell that holds the separator" if options else "Check that it is a list of rows"
            raise FairpruneError(f"{path.name} could not be read ({cause}). {hint}.") from error
        if len(table) > MAX_ROWS:
            raise _too_large(path.name)
        return first, table.to_list()[1 if options else 0 :]


def _find_header(name: str, text: str, required: Sequence[str]) -> tuple[int, str, list[str], str]:
    """The header is the first line that some separator splits into the required columns."""
    lines = list(islice(io.StringIO(text, newline=""), HEADER_SEARCH_LINES))
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            names = [column_name(cell) for cell in cells]
            if set(required) <= set(names):
                if twice := [column for column in names if column and names.count(column) > 1]:
                    raise FairpruneError(f"{name} has two columns named {twice[0]}. Rename one.")
                names = [column or f"unnamed_{position}" for position, column in enumerate(names)]
                return number, separator, names, text[sum(map(len, lines[:number])) :]
    raise FairpruneError(
        f"{name} has no header with the columns {', '.join(required)} in its first "
        f"{HEADER_SEARCH_LINES} lines. Add one, or rename the columns."
    )


def _hub_rows(repo_id: str, access: Access, config: str | None, only_split: str | None) -> list[Row]:
    rows: list[Row] = []
    options: dict[str, Any] = {"token": access.token}
    with quiet_datasets() as datasets:
        try:
            configs = [config] if config else datasets.get_dataset_config_names(repo_id, **options)
            # Data sets that have one config per category often add one that repeats them all.
            for name in [name for name in configs if name.lower() != "all"] or configs:
                splits = datasets.load_dataset(repo_id, name, streaming=True, **options)
                for split in [only_split] if only_split else splits:
                    for row in islice(splits[split], MAX_ROWS + 1 - len(rows)):
                        named = {"category": name} if len(configs) > 1 else {}
                        rows.append(named | {"split": split} | row)
        except Exception as error:  # `datasets` wraps the Hub's errors in many types.
            raise HubDataError(
                f"The data set {repo_id} could not be fetched from the Hub ({first_line(error)}). "
                "Check the name and the connection, or give a local copy."
            ) from error
    if len(rows) > MAX_ROWS:
        raise _too_large(repo_id)
    return rows


def _table(name: str, from_hub: bool, found: tuple[int, list[Row]], required: Sequence[str]) -> Table:
    first, raw_rows = found
    names = {key: column_name(key) for key in {key for row in raw_rows for key in row}}
    if raw_rows and (missing := [column for column in required if column not in names.values()]):
        raise FairpruneError(
            f"{name} lacks the column {missing[0]}; it has {', '.join(sorted(names.values())[:20])}. "
            f"It needs {', '.join(required)}."
        )
    rows, numbers = [], []
    for number, raw in enumerate(raw_rows, first):
        row: Row = {}
        for key, value in raw.items():
            if value is not None or names[key] not in row:
                row[names[key]] = value
        if any(value is not None and str(value).strip() for value in row.values()):
            rows.append(row)
            numbers.append(number)
    if not rows:
        raise FairpruneError(f"{name} has no rows. It needs rows with {', '.join(required)}.")
    return Table(name, from_hub, rows, numbers, {column: key for key, column in names.items()})
