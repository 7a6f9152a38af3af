"""The script that `matlab.py` runs. It exchanges pickles on its standard streams.

A request is (path, variable names, maximum row count). The response is ("variables", dict),
("rows", a row count over the maximum) or ("error", message).
"""

import pickle
import sys
from typing import Any

_MAX_MEMORY_BYTES = 2 << 30  # a corrupt shape can request any amount


def main() -> None:
    import scipy.io

    if sys.platform == "linux":
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= hard_limit <= _MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, hard_limit))

    response = pickle.dumps(("ready", None))
    while True:
        sys.stdout.buffer.write(response)
        sys.stdout.buffer.flush()
        try:
            path, names, max_row_count = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            shapes = [shape for name, shape, _ in scipy.io.whosmat(path) if name in names]
            row_count = max((shape[0] for shape in shapes), default=0)
            if row_count <= max_row_count:
                variables = scipy.io.loadmat(path, variable_names=names, spmatrix=False)
                row_count = max(map(_count_rows, variables.values()))
            if row_count > max_row_count:
                response = pickle.dumps(("rows", row_count))
            else:
                response = pickle.dumps(("variables", variables))
        except Exception as error:  # SciPy raises arbitrary built-in exceptions for corrupt input
            response = pickle.dumps(("error", str(error) or type(error).__name__))


def _count_rows(value: Any) -> int:
    """Return the length of the longest matrix in nested cell and struct arrays."""
    if not getattr(value, "ndim", 0):
        return 0
    if value.dtype.names:
        return max(_count_rows(value[name]) for name in value.dtype.names)
    if value.dtype.hasobject:
        return max(map(_count_rows, value.flat), default=0)
    return int(value.shape[0])


if __name__ == "__main__":
    main()
