"""Reads a Stack Exchange dump: a question with its answers is an item, and a tag is a list."""

import codecs
import dataclasses
import html
import json
import lzma
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from xml.parsers import expat

import pyarrow as pa

from listrec_jax._internal.logs import logger
from listrec_jax.data.readers.streams import get_format_suffix, open_binary
from listrec_jax.data.table import Table
from listrec_jax.errors import ListrecError

_POSTS_FILE = "Posts.xml"
_QUESTION_TYPE, _ANSWER_TYPE = "1", "2"
_COMMUNITY_USER_ID = "-1"  # the site's bot
_FABRICATED_POST_IDS = ("1000000001", "1000000010")  # Dumps since 2025 add these two posts to every site.
_CHUNK_SIZE = 2**20
# XML 1.0 forbids control characters and surrogates, even as references, but the dumps contain them.
_FORBIDDEN_REFERENCE = re.compile(
    r"&#(?:x0*(?:1?[0-9A-F]|FFF[EF]|D[89A-F][0-9A-F]{2})|0*(?:[12]?[0-9]|3[01]));", re.IGNORECASE
)
_FORBIDDEN_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclasses.dataclass(frozen=True, slots=True)
class _Question:
    title: str
    score: int
    tags: list[str]


class _PostParser:
    """Parses Posts.xml in chunks, and keeps only the attributes that the tables need."""

    def __init__(self) -> None:
        self.questions: dict[str, _Question] = {}
        self.bodies = defaultdict[str, list[tuple[int, str]]](list)  # (post id, text) by question
        self.user_items: list[tuple[str, str, str]] = []  # (user id, question id, creation date)
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unparsed_text = ""
        self._parser = expat.ParserCreate()
        self._parser.StartElementHandler = self._add_post

    def parse_chunk(self, chunk: bytes) -> None:
        if self._decoder is None:  # Dumps are in UTF-8 or UTF-16.
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(chunk))()
        # Stop after a tag, so that no character reference is divided between two chunks.
        pending_text = self._unparsed_text + self._decoder.decode(chunk)
        text, bracket, self._unparsed_text = pending_text.rpartition(">")
        self._parser.Parse(_FORBIDDEN_CHARACTER.sub(" ", _FORBIDDEN_REFERENCE.sub(" ", text + bracket)))

    def finish_document(self) -> None:
        """Raises `ExpatError` if the document is incomplete."""
        self._parser.Parse(self._unparsed_text, True)

    def _add_post(self, element: str, post: Mapping[str, str]) -> None:
        post_type = post.get("PostTypeId")
        if element != "row" or post_type not in (_QUESTION_TYPE, _ANSWER_TYPE):
            return
        if post["Id"] in _FABRICATED_POST_IDS or post.get("DeletionDate"):
            return
        question_id = post["Id"] if post_type == _QUESTION_TYPE else post.get("ParentId", "")
        if post_type == _QUESTION_TYPE:
            tags = re.findall(r"[^<>|]+", post.get("Tags", ""))
            self.questions[question_id] = _Question(post.get("Title", ""), int(post.get("Score", 0)), tags)
        body = html.unescape(re.sub("<[^>]*>", " ", post.get("Body", "")))
        self.bodies[question_id].append((int(post["Id"]), body))
        if post.get("OwnerUserId", "") not in (_COMMUNITY_USER_ID, ""):
            self.user_items.append((post["OwnerUserId"], question_id, post["CreationDate"]))


def is_dump(path: Path) -> bool:
    return _find_posts_file(path) is not None if path.is_dir() else get_format_suffix(path) in (".xml", ".7z")


def _find_posts_file(directory: Path) -> Path | None:
    return next(directory.glob(_POSTS_FILE, case_sensitive=False), None)


def read_tables(path: Path) -> dict[str, Table]:
    """Reads `Posts.xml`, its directory or its `.7z` archive."""
    path = _find_posts_file(path) or path
    posts = _parse_posts(path)
    questions = posts.questions
    orphan_count = sum(
        len(bodies) for parent_id, bodies in posts.bodies.items() if parent_id not in questions
    )
    if orphan_count:
        logger.warning("answers to questions that are not in the dump, left out: %s", f"{orphan_count:,}")

    def make_table(names: Sequence[str], rows: Sequence[tuple[str, ...]]) -> Table:
        columns = {
            name: pa.array([row[index] for row in rows], pa.string()) for index, name in enumerate(names)
        }
        return Table(str(path), pa.table(columns))

    item_ids = sorted(questions, key=lambda item_id: (-questions[item_id].score, int(item_id)))
    list_items = [(tag, item_id) for item_id in item_ids for tag in questions[item_id].tags]
    user_items = [row for row in posts.user_items if row[1] in questions]
    items = [
        (item_id, questions[item_id].title, " ".join(body for _, body in sorted(posts.bodies.pop(item_id))))
        for item_id in item_ids
    ]
    return {
        "list_items": make_table(("list_id", "item_id"), list_items),
        "user_items": make_table(("user_id", "item_id", "timestamp"), user_items),
        "items": make_table(("item_id", "title", "text"), items),
    }


def _parse_posts(path: Path) -> _PostParser:
    parser = _PostParser()
    try:
        if path.suffix.lower() == ".7z":
            _extract_posts(path, parser.parse_chunk)
        else:
            with open_binary(path) as stream:
                while chunk := stream.read(_CHUNK_SIZE):
                    parser.parse_chunk(chunk)
        parser.finish_document()
    except ListrecError:
        raise
    except (expat.ExpatError, UnicodeError, lzma.LZMAError, EOFError) as error:
        raise ListrecError(f"{path} is truncated or damaged: {error}") from error
    except (KeyError, ValueError) as error:
        raise ListrecError(f"{path} has a post with a missing or malformed attribute: {error}") from error
    return parser


def _extract_posts(path: Path, write_chunk: Callable[[bytes], None]) -> None:
    """Passes the archive's Posts.xml to `write_chunk`, without storing it."""
    try:
        import py7zr
        import py7zr.io
    except ImportError as error:
        raise ListrecError(
            f"reading {path} needs py7zr, which is installed with listrec-jax on Python 3.14 but not on "
            f"3.15; use Python 3.14, or extract {_POSTS_FILE} from the archive and read that"
        ) from error

    class Writer(py7zr.io.NullIO, py7zr.io.WriterFactory):
        def create(self, filename: str) -> "Writer":
            return self

        def write(self, chunk: bytes | bytearray) -> int:
            write_chunk(bytes(chunk))
            return len(chunk)

    try:
        with py7zr.SevenZipFile(path) as archive:
            names = [name for name in archive.getnames() if Path(name).name == _POSTS_FILE]
            if len(names) != 1:
                raise ListrecError(f"{path} must hold one {_POSTS_FILE}, but holds {len(names)}")
            archive.extract(targets=names, factory=Writer())
    except (py7zr.exceptions.ArchiveError, py7zr.exceptions.PasswordRequired) as error:
        raise ListrecError(f"{path} is truncated or damaged: {error}") from error
