"""What every module of the library does with its state: saving, loading and casting it.

``manifest`` is the saved format, ``module`` the base class that writes and checks it, ``casts`` what ``.to()`` may do,
and ``local`` the state that belongs to one process.
"""

from torchkme._state.casts import off_meta
from torchkme._state.local import LocalState
from torchkme._state.manifest import DamagedState, Saved, check_shapes
from torchkme._state.module import Stateful, reusable

__all__ = ["DamagedState", "LocalState", "Saved", "Stateful", "check_shapes", "off_meta", "reusable"]
