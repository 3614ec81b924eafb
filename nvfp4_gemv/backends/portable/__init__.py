"""The kernels for every GPU and every shape (csrc/sm80)."""

from ..dequantizing import DequantizingGemm
from .gemv import PortableGemv
from .moe import PortableMoe
from .slices import SlicedFp8Linear
from .tiled import PortableExperts, PortableGroups, PortableLinear
from .transposed import SlicedTransposed

KERNELS = (
    PortableGemv(),
    PortableLinear(),
    DequantizingGemm(PortableLinear()),
    PortableGroups(),
    PortableExperts(),
    PortableMoe(),
    SlicedFp8Linear(),
    SlicedTransposed(),
)
