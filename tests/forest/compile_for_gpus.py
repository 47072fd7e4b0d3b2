"""Compile every Triton kernel, as its wrapper launches it, for real GPUs. It needs none of them.

A program of its own, because a process that interprets Triton cannot also compile it.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dndfnet.forest.kernels import gpu
from dndfnet.models.response_norm import gpu as response_norm

TYPES = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


def launch_everything(capability, depth):
    def compile_instead(kernel, grid, *arguments, num_warps=4, **constants):
        types = [TYPES[each.dtype] if torch.is_tensor(each) else "i32" for each in arguments]
        types += ["constexpr"] * len(constants)
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
        compiled = triton.compile(
            source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps}
        )
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        print(capability, depth, kernel.__name__)

    gpu.launch = compile_instead
    dtype = torch.bfloat16 if capability >= 80 else torch.float32
    logits, leaves = torch.zeros(2, 2**depth - (depth < 3), dtype=dtype), torch.zeros(3, 2**depth)
    labels, mask = torch.zeros(2, dtype=torch.int64), torch.zeros(2, 258, dtype=torch.uint8)
    gpu.walk(logits, labels, leaves, leaves)
    gpu.add_counts(gpu.route(logits), labels, leaves, leaves)
    gpu.gather(gpu.expand(torch.zeros(2, 500), mask, 2064), mask, 500)
    maps = torch.zeros(2, 64, 25, 25, dtype=dtype).to(memory_format=torch.channels_last)
    response_norm.gradient(response_norm.normalize(maps), maps)


if __name__ == "__main__":
    for target in sys.argv[1:]:
        launch_everything(*map(int, target.split(":")))
