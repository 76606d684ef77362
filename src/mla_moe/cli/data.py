"""`mla-moe data`"""

import json
import os
import sys
from collections.abc import Mapping
from itertools import islice

from mla_moe.trainers.data import Records


def run(source: str, trainer: str | None, columns: Mapping[str, str], limit: int | None) -> None:
    try:
        for record in islice(Records(source, trainer, columns), limit):
            # As bytes, since JSON Lines are UTF-8 in any locale.
            sys.stdout.buffer.write(json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n")
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has seen enough, and Python would flush once more at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
