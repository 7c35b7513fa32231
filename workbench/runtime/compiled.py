"""How hot loops are compiled. They check no indices, so their callers do."""

from typing import Any

import numba

# Sums may be reordered, but NaN and infinity keep their meaning.
compiled: Any = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
