"""The DeepSeek-V3 recipe for the Hugging Face stack. Importing it registers its model for `deepseek_v3` checkpoints."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mla_moe.registration import *  # noqa: F403


def _load() -> None:
    """Import and register the model, and put the public names here."""
    from mla_moe import registration

    registration.register()
    globals().update({name: getattr(registration, name) for name in registration.__all__}, __all__=registration.__all__)


# Python runs this file before the command's own, and `--help` should not wait seconds for torch.
_is_module = sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] == __name__
_is_script = sys.argv == sys.orig_argv[-len(sys.argv) :] and Path(*sys.argv[:1]).name == "mla-moe"
if not (_is_module or _is_script):
    _load()
