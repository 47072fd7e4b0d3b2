"""One split's product with a sample, from its packed weights and its bit mask.

Gathering the inputs one at a time is several times slower than taking a byte of the mask, and so
eight inputs, in each step. Numba does not find that form, so it is written in LLVM's vectors.
"""

from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 8
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# For each byte and lane: which of the byte's weights the lane takes, and whether it takes one.
PLACES = (_BITS.cumsum(1) - _BITS).astype(np.int32)
CHOSEN = _BITS.astype(np.float32)


@intrinsic
def masked_dot(_: Any, weights: Any, bits: Any, x: Any, places: Any, chosen: Any) -> Any:
    """The sum of weights[k] × x[the k-th set bit].

    Args:
        weights: At least LANES contiguous float32.
        bits: Contiguous bytes, lowest bit first.
        x: LANES contiguous float32 for each of those bytes.
        places, chosen: The tables PLACES and CHOSEN.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        weights, bits, x, places, chosen = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        size, lane_type = weights.nitems.type, ir.IntType(32)
        floats = ir.VectorType(ir.FloatType(), LANES)

        def eight(array: Any, start: Any, element: Any = floats.element) -> Any:
            pointer = ir.VectorType(element, LANES).as_pointer()
            return builder.load(builder.bitcast(builder.gep(array.data, [start]), pointer), align=4)

        def vector(kind: Any, values: Any) -> Any:
            result = kind(None)
            for lane, value in enumerate(values):
                result = builder.insert_element(result, value, lane_type(lane))
            return result

        def lanes(of: Any) -> list[Any]:
            return [builder.extract_element(of, lane_type(lane)) for lane in range(LANES)]

        sums, found = (cgutils.alloca_once_value(builder, zero) for zero in (floats(None), size(0)))
        last = builder.sub(weights.nitems, size(LANES))
        with cgutils.for_range(builder, bits.nitems) as loop:
            byte = builder.zext(builder.load(builder.gep(bits.data, [loop.index])), size)
            row, first = builder.mul(byte, size(LANES)), builder.load(found)
            # Near the end, read the last eight weights, so that no mask can lead outside them.
            start = builder.select(builder.icmp_signed("<", first, last), first, last)
            skipped = builder.trunc(builder.sub(first, start), lane_type)
            place = eight(places, row, lane_type)
            place = builder.add(place, vector(place.type, [skipped] * LANES))
            place = builder.and_(place, place.type([LANES - 1] * LANES))
            packed = eight(weights, start)
            spread = vector(floats, (builder.extract_element(packed, at) for at in lanes(place)))
            inputs = eight(x, builder.mul(loop.index, size(LANES)))
            terms = builder.fmul(spread, builder.fmul(inputs, eight(chosen, row)))
            builder.store(builder.fadd(builder.load(sums), terms), sums)
            builder.store(builder.add(first, builder.ctpop(byte)), found)
        return reduce(builder.fadd, lanes(builder.load(sums)))

    return types.float32(weights, bits, x, places, chosen), generate
