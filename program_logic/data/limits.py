"""The sizes past which input is refused. docs/data-format.md lists them for users."""

MAX_INDEX = 2**26
MAX_CLASSES = 10_000
MAX_MODEL_WEIGHTS = 2**27  # 512 MiB as float32; an optimizer keeps several tensors of that size.

MAX_LINE_BYTES = 32 * 2**20
MAX_FILE_BYTES = 2**30  # One client, also once unpacked.
MAX_PARTITION_CLIENTS = 1_000_000
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_NUMBER_CHARACTERS = 31  # The most that TensorFlow converts.
MAX_TABLE_COLUMNS = 10_000
MAX_TABLE_CELLS = 2**28  # One client's rows times the columns.
MAX_CATEGORIES = 1000  # Of one column. The rarer ones share a column.

TABLE_TOO_LARGE = (
    f"the table has more than the limit of {MAX_TABLE_CELLS:,} cells for one client; "
    "split it with `python -m program.partition`"
)
LINE_TOO_LONG = f"the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
FILE_TOO_LARGE = (
    f"the file holds more than the limit of {MAX_FILE_BYTES >> 30} GiB of text for one client; "
    "split it with `python -m program.partition`"
)
