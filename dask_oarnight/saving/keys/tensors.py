"""PyTorch's tensors in keys and in saved results. Their pickles hold addresses in memory, so those will not do.

CuPy needs nothing here: it pickles an array as a NumPy one, which it puts back on the current GPU.
"""

import hashlib
import io
import sys
from typing import Any

# So many elements come to the host at a time.
_CHUNK = 2**22


def take_apart(value: Any) -> tuple[object, list[Any]] | None:
    """A tag and the parts, for a dense tensor or a storage. Other tensors are pickled as some of those."""
    torch: Any = sys.modules.get("torch")
    kind = type(value)
    if not str(kind.__module__).startswith("torch") or not hasattr(torch, "Tensor"):
        return None
    if kind is torch.TypedStorage:
        return ("typed storage", str(value.dtype)), [value._untyped_storage]
    if kind is torch.UntypedStorage:
        content = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value)
        return ("storage", value.device.type, _digest(torch, content)), []
    if not isinstance(value, torch.Tensor):
        return None
    if value.grad_fn is not None:
        raise TypeError("a tensor is part of an autograd graph; detach it")
    is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)
    if kind not in (torch.Tensor, torch.nn.Parameter) or not is_dense:
        return None
    # The kind of device counts, since the result will follow it. Which card it is does not.
    description = (
        kind.__name__,
        str(value.dtype),
        tuple(value.shape),
        value.device.type,
        value.requires_grad,
    )
    return ("tensor", *description, _digest(torch, value)), [value.grad, vars(value) or None]


def _digest(torch: Any, tensor: Any) -> bytes:
    """By content, whatever its layout in memory."""
    digest = hashlib.sha256()
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK].clone(memory_format=torch.contiguous_format).cpu()
        digest.update(chunk.view(torch.uint8).numpy())
    return digest.digest()


def load_storage(saved: bytes) -> Any:
    """In place of PyTorch's own, which insists on the card's number. Raises if no GPU is in sight."""
    torch: Any = sys.modules["torch"]

    def place(storage: Any, location: str) -> Any:
        kind, _, number = location.partition(":")
        is_gone = kind == "cuda" and 0 < torch.cuda.device_count() <= int(number or 0)
        # None leaves it to PyTorch.
        return storage.cuda() if is_gone else None

    return torch.load(io.BytesIO(saved), map_location=place, weights_only=False)
