"""The largest input that Lockstep takes. Anything larger is refused, never cut short."""

MAX_ROW_CHARS = 1_000_000  # of a line, a cell, a CoNLL sentence or a file in a class folder
MAX_JSON_DEPTH = 32  # lists and objects inside one another
MAX_JSON_CHARS = 200_000_000  # of a JSON array or SQuAD file, which is loaded whole
MAX_LABELS = 5000  # per task

TOO_LONG = f"longer than the limit of {MAX_ROW_CHARS:,} characters"

HEAD_ROWS = 50  # how far to look for a header or a delimiter
SAMPLE_ROWS = 200  # the rows of each file from which its layout is worked out
