"""Silencing the exporter's and the quantizer's advice, which users cannot act on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    # With a handler present, the quantizer's logging.warning() does not configure the root logger.
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
        logging.root.removeHandler(handler)
