"""A model of torch's caching allocator, to tell whether a trace of allocations fits a limit."""

from dataclasses import dataclass

MIB = 1 << 20


@dataclass(eq=False)
class Block:
    segment: list  # its blocks, in the order of their addresses
    size: int
    is_small: bool
    is_free: bool = True


def fits(allocations, limit):
    """`allocations` are (address, bytes), with negative bytes to free."""
    segments, free, in_use = [], set(), {}
    for address, size in allocations:
        if size < 0:
            _release(in_use.pop(address), free)
            continue
        size = _rounded_up(size, 512)
        is_small = size <= MIB
        suitable = [block for block in free if block.is_small == is_small and block.size >= size]
        if not suitable:
            wanted = 2 * MIB if is_small else 20 * MIB if size < 10 * MIB else size
            wanted = _rounded_up(wanted, 2 * MIB)
            if _reserved(segments) + wanted > limit:  # only wholly free segments can go back
                empty = {segment[0] for segment in segments if len(segment) == 1} & free
                segments, free = [each for each in segments if each[0] not in empty], free - empty
            if _reserved(segments) + wanted > limit:
                return False
            segments.append(segment := [])
            segment.append(Block(segment, wanted, is_small))
            suitable = segment
        block = min(suitable, key=lambda block: block.size)
        free.discard(block)
        block.is_free, in_use[address] = False, block
        if (rest := block.size - size) > (0 if is_small else MIB):
            block.size, remainder = size, Block(block.segment, rest, is_small)
            block.segment.insert(block.segment.index(block) + 1, remainder)
            free.add(remainder)
    return True


def _release(block, free):
    segment = block.segment
    place = segment.index(block)
    for neighbour in segment[max(0, place - 1) : place + 2]:
        if neighbour.is_free:
            block.size += neighbour.size
            segment.remove(neighbour)
            free.remove(neighbour)
    block.is_free = True
    free.add(block)


def _reserved(segments):
    return sum(block.size for segment in segments for block in segment)


def _rounded_up(size, multiple):
    return -(-size // multiple) * multiple
