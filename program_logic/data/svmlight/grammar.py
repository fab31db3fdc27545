"""What an svmlight line may look like, and why one does not, as RE2 patterns.

RE2 matches in linear time, so no input can make validation slow. `\\C` is any byte, valid UTF-8 or not.
"""

from program_logic.data import limits

# A byte-order mark is a space like any other: joined files carry one in the middle.
SPACE = "(?:[ \t\f\v]|\u00a0|\ufeff)"
BLANK_LINE = rf"{SPACE}*(?:#\C*)?"
# Rows, features and labels, as the extreme classification sets begin.
COUNT_HEADER = rf"{SPACE}*(\d{{1,18}}){SPACE}+\d+{SPACE}+\d+{SPACE}*"
WRONG_COUNT = "three whole numbers make a count header, but the file has another number of rows; correct or remove it"

INT64_DIGITS = 18  # Every number of this many digits fits.
SURPLUS_DECIMALS = r"(\.\d{20})\d+"
HAS_LONG_NUMBER = rf"\C*[\d.eE+-]{{{limits.MAX_NUMBER_CHARACTERS + 1}}}\C*"
SPACED_COLON = r":[ \t]+"
QID = "qid:[ \t]*[^\\x00-\\x20:\u00a0\ufeff]+"

NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_WHOLE = r"[+-]?\d+(?:\.0*)?"
_LABELS = rf"(?:{NUMBER}|{_WHOLE}(?:{SPACE}*,{SPACE}*{_WHOLE})+)"
_SHORT_INDEX = rf"\d{{1,{INT64_DIGITS}}}"
_SHORT_NUMBER = r"[+-]?(?:\d(?:\.\d{0,20})?(?:[eE][+-]?\d{1,3})?|\d{1,12}(?:\.\d{0,17})?)"

# XGBoost's first word, and SVM-light's special pairs. The groups are what stays, and the weight.
WEIGHTED_LABEL = rf"^({SPACE}*{_LABELS}):({NUMBER})(\s|#|$|\xa0)"
COST = rf"^([^#]*?(?:^|{SPACE}))cost:[ \t]*([^\s#]*)"
SLACK_ID = rf"^([^#]*?(?:^|{SPACE}))sid:[ \t]*\d+"

_PLAIN_LABELS = rf"{_SHORT_NUMBER}|\d{{1,9}}(?:,\d{{1,9}})+"
_PLAIN_PAIRS = rf"(?:[ \t]+{_SHORT_INDEX}:{_SHORT_NUMBER})*\s*"

# The commonest lines, whose numbers can be converted just as they are.
PLAIN_LINE = rf"[ \t]*(?:{_PLAIN_LABELS}|{_SHORT_INDEX}:{_SHORT_NUMBER})?{_PLAIN_PAIRS}"
PLAIN_BUT_FOR_QID = rf"(?:{_PLAIN_LABELS})?(?:[ \t]+{QID})?{_PLAIN_PAIRS}"

NOT_FINITE = "a value is not a finite number within the range of float32"
LABEL_NOT_FINITE = "the label is not a finite number within the range of float32"
MISSING_VALUE = "3.4e38"  # What a word such as nan is read as, where it stands for a missing value.
BAD_WEIGHT = "the row's weight is not a number of 0 or more within the range of float32"
MAY_BE_WEIGHTED = "if rows begin with LABEL:WEIGHT, use `weighted_labels`"
_NOT_SVMLIGHT = "not svmlight (label index:value index:value ...)"
TABLE_ADVICE = "to read a table, name its label's header with `label_column`"
LOOKS_LIKE_CSV = f"this looks like CSV, {_NOT_SVMLIGHT}; {TABLE_ADVICE}"

# (pattern, cause) for an invalid line as it was written, less its comment. These come before `diagnoses`.
OTHER_FORMATS = [
    (rf"\s*{_LABELS}:{NUMBER}\s+qid:.*", f"a qid stands straight after the label; {MAY_BE_WEIGHTED}"),
    (rf"(?:\s*{NUMBER})?(?:\s+\d+:\d+:{NUMBER})+\s*", f"this looks like libffm (field:index:value), {_NOT_SVMLIGHT}"),
    (r"(?:[^|\x00]*\s[^|\s]*)?\|.*", f"this looks like Vowpal Wabbit's format (label |names), {_NOT_SVMLIGHT}"),
    (r"\s*__label__.*", f"this looks like fastText's format, {_NOT_SVMLIGHT}"),
    (r"\s*(?i:@relation)\s.*", f"this looks like Weka's ARFF, {_NOT_SVMLIGHT}"),
    (r'\s*[\[{]\s*["{].*', f"this looks like JSON, {_NOT_SVMLIGHT}"),
    (
        r"\s*[^:\s\x00][^:\x00]*\t[^:\s][^:]*",
        f"this looks like a dense tab-separated table, {_NOT_SVMLIGHT}; {TABLE_ADVICE}",
    ),
]


def index_too_high(max_index: int | None) -> str:
    if max_index is None:
        return "an index does not fit in 64 bits"
    advice = "raise `num_features`, or fold" if max_index < limits.MAX_INDEX else "whatever `num_features` says; fold"
    return f"an index is above {max_index}, the highest allowed: {advice} large indices with `hash_buckets`"


def valid_words(max_index: int | None) -> str:
    """One or more words that can begin a line, each followed by spaces."""
    pair = rf"{_any_index() if max_index is None else _SHORT_INDEX}:{NUMBER}{SPACE}+"
    return rf"{SPACE}*(?:(?:{_LABELS}{SPACE}+)?{QID}{SPACE}+|{_LABELS}{SPACE}+|{pair})(?:{pair})*"


def diagnoses(max_index: int | None) -> list[tuple[str, str]]:
    """(pattern, cause) for an invalid line whose `valid_words` were replaced by `#`. The first match holds."""
    text = r"[^\x00-\x08\x0e-\x1f]*"
    not_finite = rf"[+-]?(?i:nan|inf|infinity)\s{text}"
    rules = [
        ("#", f"a number is longer than the limit of {limits.MAX_NUMBER_CHARACTERS} characters"),
        (rf"{text}[\r\n]{text}", "one example holds several lines"),
        (r"[^:\x00-\x08]*[,;][^:\x00-\x08]*", LOOKS_LIKE_CSV),
        (rf"[\"']{text}", "the line begins with a quotation mark, not a label; save the file as plain text"),
        (rf"#?(?:cost|sid):{text}", "a row has one weight at most, and one sid, which is a whole number"),
        (rf"#?qid:{text}", "a qid needs a value without colons, and stands once, straight after the label"),
        (rf"#?\d+:[^\s,;]*[,;]{text}", "a value holds a comma or semicolon; write 0.5, with spaces between pairs"),
        (rf"#?\d+:{not_finite}", f"{NOT_FINITE}; if nan stands for a missing value, give `missing_values=nan`"),
        (rf"#?\d+:(?:\s|[^\s:]*:){text}", "an index:value pair has no value, or no space after it"),
        (rf"#?\d+:{NUMBER}{SPACE}{text}", index_too_high(max_index)),
        (rf"#?\d+:{text}", "a value is not a number"),
        (rf"{_LABELS}:{NUMBER}\s{text}", f"an index is not a whole number of 0 or more; {MAY_BE_WEIGHTED}"),
        (rf"#?[^\s:,]*:{text}", "an index is not a whole number of 0 or more"),
        (rf"#(?:{NUMBER}\s+)+", "expected an index:value pair; svmlight is not a dense table of numbers"),
        (rf"#{text}", "expected an index:value pair"),
        (not_finite, LABEL_NOT_FINITE),
        (rf"\S*,{text}", "a list of labels must be whole numbers with commas between them, and a space after it"),
        (text, "the label is not a number"),
    ]
    return [*rules, (r"\C*", "this is not UTF-8 text; save it as UTF-8, or unpack it if it is an archive")]


def _any_index() -> str:
    """The whole numbers below 2**64."""
    top = str(2**64 - 1)
    lower = [rf"{top[:at]}[0-{int(digit) - 1}]\d{{{len(top) - at - 1}}}" for at, digit in enumerate(top) if int(digit)]
    return rf"(?:\d{{1,{len(top) - 1}}}|{'|'.join(lower)}|{top})"
