"""Names for svmlight indices, from a text file."""

import re

from program_logic import errors

_NUMBERED = re.compile(r"(\d{1,18})(?:\s*[,;:]\s*|\s+)(\S.*?)(?:\t(?:i|q|int|float))?")  # Also XGBoost's feature map.


def parse_names(content: bytes, highest_index: int, uses_zero: bool) -> dict[str, str]:
    """The name of each index, by the index as text.

    Args:
      content: A line for each index: `INDEX NAME`, or only the name. Bare names count from 0 or 1, as the data does.
      highest_index: That the data has.
      uses_zero: Whether the data is known to have the index 0.

    Raises:
      UserError: If the file is not UTF-8, or has fewer bare names than the data has indices.
    """
    try:
        lines = [line.strip() for line in content.decode("utf-8-sig").rstrip().splitlines()]
    except UnicodeDecodeError:
        raise errors.UserError("`feature_names` is not UTF-8 text. Save it as UTF-8.") from None
    numbered = [_NUMBERED.fullmatch(line) for line in lines if line]
    if lines and all(numbered):
        return {str(int(found[1])): found[2] for found in numbered if found}
    first = 0 if uses_zero or len(lines) == highest_index + 1 else 1
    if first + len(lines) <= highest_index:
        raise errors.UserError(
            f"`feature_names` has {len(lines):,} names, and the indices go from {first} to {highest_index:,}. "
            "To name only some, write each line as INDEX NAME."
        )
    return {str(index): name for index, name in enumerate(lines, first) if name}
