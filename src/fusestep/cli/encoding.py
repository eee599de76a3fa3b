"""Lets any text be printed, also where the encoding is Windows' for a pipe, which has no Greek."""

import codecs
import io
import sys
import unicodedata

_SYMBOLS = {
    **{"←": "<-", "−": "-", "·": "*", "×": "x", "±": "+-", "‖": "||", "√": "sqrt"},
    **{"²": "^2", "³": "^3", "ᵀ": "^T", "µ": "u", "λ": "lambda"},  # Unicode spells it "lamda"
}


def spell_what_cannot_be_encoded() -> None:
    """The encoding stays, since it is the one that the reader expects."""
    codecs.register_error("fusestep.spell", _spell)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.startswith("utf"):
        sys.stdout.reconfigure(errors="fusestep.spell")


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_in_ascii, error.object[error.start : error.end])), error.end


def _in_ascii(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    match unicodedata.name(character, "").split():
        case ["GREEK", size, "LETTER", name]:
            return name.title() if size == "CAPITAL" else name.lower()
    return character.encode("ascii", "backslashreplace").decode()
