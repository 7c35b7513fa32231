"""How hot loops are compiled. They check no indices, so their callers do."""

from typing import Any

import numba

# Sums may be reordered, but NaN and infinity keep their meaning.
compiled: Any = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# For a helper of a hot loop. A real call would count references to its arrays, which threads then fight over.
inlined: Any = numba.njit(inline="always", error_model="numpy")
