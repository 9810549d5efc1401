"""Lets inductor write its CUDA code for the stand-in, and Triton's interpreter run it."""

import inspect
import os
import sys

import torch


def _allocate(size, stride, dtype):
    """The real one goes past the dispatcher."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def install():
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton was imported before its interpreter was turned on.")
    os.environ["TRITON_INTERPRET"] = "1"
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = _allocate

    import triton.language as tl
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from torch.utils import _triton
    from triton.runtime.interpreter import InterpretedFunction

    InterpretedFunction.src = property(lambda kernel: inspect.getsource(kernel.fn))  # as a compiled kernel has
    CudaInterface.get_raw_stream = staticmethod(lambda index: 0)
    _triton.triton_hash_with_backend = lambda: "standin"
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.precompile = lambda *args, **kwargs: None
    # libdevice is a GPU's binary. The interpreter swaps the functions of `tl` at each launch, so they are found late.
    for name in ("erf", "exp", "log", "rsqrt", "sqrt"):
        setattr(triton_helpers.libdevice, name, lambda x, name=name: getattr(tl, name)(x))
    config.compile_threads = 1
    config.use_static_cuda_launcher = False
    config.triton.autotune_pointwise = False
    config.size_asserts = False
    config.shape_padding = False  # it is chosen by timing
