"""Which files are one log, and the pattern that names them and their successors."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from bidloop.config.inference.evidence import follows
from bidloop.config.inference.names import ORDER_FACTS, kind_in
from bidloop.config.inference.samples import Header, Sample, header_of, sample_of
from bidloop_contract.errors import InputError
from bidloop_contract.events.kinds import Kind
from streams.decoding.names import plain
from streams.files.listing import find_files
from streams.files.paths import LogPath, partition_in

_VARYING = re.compile(
    r"(?<==)[^/]*(?=/)|(?<![a-z])(?:[0-9a-f]{8,}|c?\d+)(?![a-z])|\d+", re.IGNORECASE
)
"""What differs between the files of one log: a partition's value, a date, a number or a hash."""

_DATED = re.compile(r"(?<=[=/])\d[^/]*")

_File = tuple[LogPath, str, Header]


def group_files(paths: Iterable[LogPath], doubts: list[str]) -> list[Sample]:
    """Files that are named alike are one log, and so are those with the same columns, unless
    their names or their rows say that they are steps of the funnel."""
    families: dict[tuple[str, Kind | None], list[_File]] = {}
    for path in paths:
        name = path.name_from(Path.cwd())
        if name.endswith((".toml", ".md")):
            continue
        if (header := header_of(path, name)) is None:
            doubts.append(f"{name} is empty, and is left out.")
            continue
        families.setdefault((_wild(name), _kind_named(name)), []).append((path, name, header))
    logs: list[tuple[list[_File], Sample]] = []
    for files in (files for family in families.values() for files in _logs_among(family)):
        sample = sample_of(files)
        sample.kind = _kind_named(sample.name)
        if log := next((log for log in logs if _is_one_log(log, (files, sample))), None):
            log[0].extend(files)
        else:
            logs.append((files, sample))
    for files, sample in logs:
        if len(files) > len(sample.paths):
            whole = sample_of(files)
            sample.paths, sample.columns = whole.paths, whole.columns
    return [sample for _, sample in logs]


def patterns_of(paths: Sequence[LogPath], given: Sequence[str], beside: Path | None) -> list[str]:
    """A folder or a glob wherever that names just these files, so that tomorrow's are read too."""
    addresses = [path.address for path in paths]
    own, left, patterns = set(addresses), set(addresses), []
    for pattern in _candidates(addresses, given, beside):
        if not left:
            break
        with suppress(InputError):
            found = {file.address for file in find_files([pattern], Path.cwd(), "")}
            if found <= own and found & left:
                patterns.append(pattern)
                left -= found
    patterns += [address for address in addresses if address in left]
    return [pattern.removeprefix(f"{beside}/") if beside else pattern for pattern in patterns]


def _candidates(addresses: list[str], given: Sequence[str], beside: Path | None) -> Iterator[str]:
    """The widest first. A single file that was named stays as it is."""
    full = [p.rstrip("/") if "://" in p else os.path.abspath(Path(p).expanduser()) for p in given]  # noqa: PTH100
    # Results are written into these two, and would be read as logs.
    unfit = [f"{folder}/" for folder in (beside, Path.cwd()) if folder]
    folders = {
        address[: slash.start()]
        for address in addresses
        for slash in re.finditer("/", address)
        if any(f"{address[: slash.start()]}/".startswith(f"{top}/") for top in full)
    }
    for folder in sorted(folders, key=lambda folder: (len(folder), folder)):
        if not any(other.startswith(f"{folder}/") for other in unfit):
            top = next(top for top in full if f"{folder}/".startswith(f"{top}/"))
            if _DATED.search(below := folder.removeprefix(top)):
                yield glob.escape(top) + _DATED.sub("*", glob.escape(below))
            yield folder
    yield from (p for p in full if glob.has_magic(p) and p not in addresses)
    if len(addresses) > 1 or addresses[0] not in full:
        fixed = [top for top in full if top not in addresses] + [str(Path.cwd())]
        yield from dict.fromkeys(_wild_below(address, fixed) for address in addresses)


def _wild_below(address: str, folders: list[str]) -> str:
    top = next((f for f in folders if address.startswith(f"{f}/")), posixpath.dirname(address))
    return f"{glob.escape(top)}/{_wild(glob.escape(address.removeprefix(f'{top}/')))}"


def _wild(path: str) -> str:
    """
    >>> _wild("clicks/dt=2024-03-13/part-00001-7f3a9c2e.csv.bz2"), _wild("imp.20240313.txt")
    ('clicks/dt=*/part-*.csv.bz2', 'imp.*.txt')
    """
    stem, suffix = re.findall(r"^(.*?)((?:\.[a-z]\w*)*)$", path, re.DOTALL)[0]
    return re.sub(r"\*(?:[-_:T]?\*)+", "*", _VARYING.sub("*", stem)) + str(suffix)


def _kind_named(name: str) -> Kind | None:
    """By the file's name, a partition such as type=click, or else the name of its folder."""
    *folders, file = name.split("/")
    named = [folder for folder in folders if re.search("[a-z]", folder, re.I) and "=" not in folder]
    types = [v for k, v in partition_in(name).items() if v and re.search("type|kind|event|log", k)]
    return next(filter(None, map(kind_in, [file, *types, *named[-1:]])), None)


def _logs_among(family: list[_File]) -> list[list[_File]]:
    """Later days may have more columns, and JSON leaves out what is empty. But log1, log2 and
    log3 may be the three steps."""
    logs: list[list[_File]] = []
    for file in family:
        for files in logs:
            one, other = files[-1][2], file[2]
            first, second = (set(map(plain, header.names)) for header in (one, other))
            alike = len(first & second) >= 0.6 * min(len(first), len(second))
            if first != second and (one.made_up or other.made_up or not alike):
                continue
            if len(family) > len(Kind) or not _are_steps(sample_of(files), sample_of([file])):
                files.append(file)
                break
        else:
            logs.append([file])
    return logs


def _is_one_log(one: tuple[list[_File], Sample], other: tuple[list[_File], Sample]) -> bool:
    first, second = (set(map(plain, files[0][2].names)) for files, _ in (one, other))
    if first != second or len({one[1].kind, other[1].kind} - {None}) > 1:
        return False
    if any(column.named(ORDER_FACTS) for column in one[1].columns):  # a purchase after an install
        one[1].kind = one[1].kind or other[1].kind
        return True
    return not _are_steps(one[1], other[1])


def _are_steps(one: Sample, other: Sample) -> bool:
    return bool(follows(one, other) or follows(other, one))
