"""Array type aliases."""

import numpy as np
from numpy.typing import NDArray

type ImageArray = NDArray[np.uint8]
type FloatArray = NDArray[np.floating]

type Float32Array = NDArray[np.float32]
