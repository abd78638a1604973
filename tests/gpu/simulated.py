"""Ordinary tensors that act as if they were on a CUDA card.

They say that they are there, refuse NumPy and host tensors, use up its memory, and log what would hold a card up.
"""

import contextlib
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CARD = torch.device("cuda", 0)
READS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__repr__",
    "__format__",
    "equal",
    "allclose",
}
# The size of their result depends on the values.
SIZED_LATE = {"nonzero", "bincount", "masked_select", "unique", "unique_consecutive", "repeat_interleave", "coalesce"}
SIZED_LATE |= {"to_sparse", "to_sparse_csr"}
SORTS = {"sort", "argsort", "unique", "coalesce", "to_sparse_csr"}
INDEXING = {"__getitem__", "__setitem__", "index_put_"}
TAKE_ANY_DEVICE = {"__set__", "copy_", "view_as", "expand_as", "backward", "grad", "_has_compatible_shallow_copy_type"}


def _storages(tensor):
    if tensor.layout == torch.strided:
        return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []
    return [(tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()]


def _is_on_card(tensor):
    return any(hasattr(storage, "is_on_card") for storage in _storages(tensor))


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Stream:
    def __init__(self, card):
        self.device, self._card = CARD, card

    def wait_stream(self, other):
        self._card.events.append("join")

    def record_event(self):
        return SimpleNamespace(synchronize=lambda: self._card.events.append("throttle"))


class Card(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.capacity, self.used, self.peak, self.fault = 2**36, 0, 0, None
        self.waits, self.events = [], []  # where each wait came from; and the uploads, sorts and streams' steps
        self._stream = self._work = Stream(self)
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_capability": lambda device: (9, 0),
            "mem_get_info": lambda device: (self.capacity - self.used, self.capacity),
            "memory_reserved": lambda device: self.used,
            "memory_allocated": lambda device: self.used,
            "is_current_stream_capturing": lambda: False,
            "current_stream": lambda device: self._work,
            "Stream": lambda device: Stream(self),
            "stream": self._on_stream,
            "device": lambda device: contextlib.nullcontext(),
            "device_of": lambda tensor: torch._C.DisableTorchFunction(),  # a kernel sees plain memory
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self.events.append("kept"))
        node = torch.autograd.function.BackwardCFunction
        for name in {"apply", "apply_boxed"} & set(vars(node)):
            monkeypatch.setattr(node, name, self._inside_backward(getattr(node, name)))

    def _inside_backward(self, apply):
        """Autograd's own nodes run out of our sight, so what they hand on is put on the card here."""

        def run(node, *upstream):
            if not self._is_card_graph:
                return apply(node, *upstream)
            self._place(upstream)
            with self:
                return apply(node, *upstream)

        return run

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self._stream = stream
        yield
        self._stream = self._work

    def _wait(self, cause):
        ours = [frame for frame in traceback.extract_stack(limit=12) if "torch_logcost" in frame.filename]
        self.waits.append(" < ".join([cause, *(f"{frame.name}:{frame.lineno}" for frame in ours[:-4:-1])]))

    def _place(self, results):
        for tensor in tree_leaves(results):
            for storage in _storages(tensor) if isinstance(tensor, torch.Tensor) and not tensor.is_meta else ():
                if not hasattr(storage, "is_on_card"):
                    size = storage.nbytes() + (0 if tensor.layout == torch.strided else 4 * tensor._nnz())
                    if self.fault or self.used + size > self.capacity:
                        raise self.fault or torch.OutOfMemoryError("CUDA out of memory.\nSee the documentation.")
                    storage.is_on_card = True
                    self._use(size)
                    weakref.finalize(storage, self._use, -size)
        return results

    def _use(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)

    def _upload(self, is_blocking):
        self.events.append("upload" if self._stream is self._work else "upload aside")
        if is_blocking:
            self._wait("upload")

    def _move(self, tensor, name, arguments, options):
        like = next((each for each in arguments if isinstance(each, torch.Tensor)), None)
        device = next((each for each in arguments if isinstance(each, str | torch.device)), options.get("device"))
        dtype = next((each for each in arguments if isinstance(each, torch.dtype)), options.get("dtype"))
        was_on_card, is_blocking = _is_on_card(tensor), not (options.get("non_blocking") or True in arguments[2:])
        goes_to_card = name == "cuda" or (name == "to" and (was_on_card if device is None else _is_cuda(device)))
        if like is not None:
            goes_to_card, dtype = _is_on_card(like), like.dtype
        if device is not None and torch.device(device).type == "meta":
            return tensor.to("meta")
        if goes_to_card and not was_on_card:
            self._upload(is_blocking)
        elif was_on_card and not goes_to_card and is_blocking:
            self._wait(name)
        copy = goes_to_card != was_on_card or options.get("copy", False)
        moved = tensor.to(
            dtype or tensor.dtype, copy=copy, memory_format=options.get("memory_format", torch.preserve_format)
        )
        return self._place(moved) if goes_to_card else moved

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name in ("to", "cpu", "cuda"):
            return self._move(arguments[0], name, arguments[1:], options)
        leaves = tree_leaves((arguments, options))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        on_card = any(map(_is_on_card, tensors))
        if name == "__get__" and on_card:
            lie = {"device": CARD, "is_cuda": True, "is_cpu": False}.get(getattr(function.__self__, "__name__", ""))
            return self._place(function(*arguments)) if lie is None else lie
        options.pop("pin_memory", None)
        if name in ("backward", "grad"):
            self._is_card_graph = on_card
        if on_card:
            self._judge(name, arguments, options, leaves, tensors)
        if name == "copy_" and not _is_on_card(arguments[0]):
            on_card = False
        if options.get("device") is not None:
            if on_card and name == "as_tensor":
                return self._move(arguments[0], "to", (), options)
            if on_card := _is_cuda(options["device"]):
                options["device"] = "cpu"
        if on_card and name in ("tensor", "as_tensor", "new_tensor"):
            self._upload(True)
            return self._place(function(*arguments, **options).clone())
        if name == "mm" and "out_dtype" in options:  # CUDA alone has it
            assert arguments[0].dtype == torch.float16 or torch.cuda.get_device_capability(CARD)[0] >= 8
            dtype = options.pop("out_dtype")
            arguments = [each.to(dtype) for each in arguments]
        results = function(*arguments, **options)
        return self._place(results) if on_card else results

    def _judge(self, name, arguments, options, leaves, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a cuda:0 tensor to NumPy")
        is_strict = name in ("cat", "stack", "column_stack")  # elsewhere a 0-dim host tensor is a number
        on_host = [each for each in tensors if not (_is_on_card(each) or each.is_meta) and (each.dim() or is_strict)]
        on_host += [each for each in leaves if isinstance(each, np.ndarray)]
        if name in INDEXING and _is_on_card(arguments[0]):
            indices = [each for each in tree_leaves(arguments[1]) if isinstance(each, torch.Tensor | np.ndarray)]
            has_mask = any(each.dtype in (torch.bool, bool) for each in indices)
            sets_number = indices and name == "__setitem__" and not isinstance(arguments[2], torch.Tensor)
            if on_host or has_mask or sets_number:
                self._wait(name)
        elif on_host and name == "copy_":
            self._wait(name)
        elif name not in TAKE_ANY_DEVICE and (
            on_host or (name.endswith("_") and "__" not in name and not _is_on_card(tensors[0]))
        ):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        is_known = name == "repeat_interleave" and ("output_size" in options or isinstance(arguments[-1], int))
        if name in READS or (name in SIZED_LATE and not is_known):
            self._wait(name)
        if name in SORTS or (name in ("mv", "mm", "_sparse_mm") and arguments[0].layout == torch.sparse_csc):
            self.events.append("sort")
