"""A pretended accelerator, which finds device mistakes without one.

Its tensors claim the device `meta` and hold their numbers on the CPU. As with CUDA, they mix with no CPU
tensor but a scalar or an index, and NumPy cannot read them.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "meta"
aten = torch.ops.aten
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, numbers.shape, dtype=numbers.dtype, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    def tolist(self):
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


def _dispatch(function, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = any(isinstance(x, Remote) for x in tensors)
    checked = [args[0], *args[2:3]] if function in INDEXING else tensors
    local = [x for x in checked if isinstance(x, torch.Tensor) and not isinstance(x, Remote) and x.ndim]
    if remote and local and function is not aten.copy_.default:
        raise RuntimeError(f"{function} mixes devices")
    if kwargs.get("device") is not None:
        remote, kwargs = torch.device(kwargs["device"]).type == DEVICE, {**kwargs, "device": "cpu"}
    plain_args, plain_kwargs = tree_map_only(Remote, lambda x: x.numbers, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    if function.__name__.partition(".")[0].endswith("_") and isinstance(result, torch.Tensor):
        return args[0]
    return tree_map_only(torch.Tensor, Remote, result) if remote else result


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _dispatch(function, args, kwargs or {})


class _Constructors(TorchFunctionMode):
    """These two move their result where no dispatch mode sees it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


@contextlib.contextmanager
def pretending():
    with _Constructors(), _Operators():
        yield
