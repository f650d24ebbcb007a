"""Checksums that are equal on two machines exactly if their states are."""

import ctypes
import hashlib
from collections.abc import Mapping, Set
from typing import Any

import torch
import xxhash

from asyncrdzv.torch._compat import inner_tensors
from asyncrdzv.torch._tensors.packing import has_plain_memory, is_dense, memory_of
from asyncrdzv.torch._tensors.tree import is_dtensor, is_simple, is_tensor, leaves, local_of

_PIECE_BYTES = 2**26

#: Checksums by the address and size of their memory, which must not change while this is in use.
Known = dict[tuple[int, int], int]


def span_of(block: torch.Tensor) -> tuple[int, int]:
    return block.data_ptr(), block.nbytes


def block_checksum(block: torch.Tensor, known: Known | None = None) -> int:
    """Of the memory that a dense tensor fills. It has 63 bits, so that it fits in a tensor."""
    known, place = {} if known is None else known, span_of(block)
    if place not in known:
        digest = xxhash.xxh3_64()
        for piece in [block] if block.is_cpu else memory_of(block).split(_PIECE_BYTES):
            piece = piece.cpu()
            digest.update((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
        known[place] = digest.intdigest() >> 1
    return known[place]


def checksum(tree: Any, known: Known | None = None) -> str:
    """Covers values, dtypes and strides, but neither devices nor the order of dicts and sets."""
    return hashlib.sha256(_describe(tree, known).encode()).hexdigest()[:16]


def checksums(tree: Any) -> dict[str, int]:
    """One checksum for each tensor in `tree`, by its path. A DTensor counts as its local part."""
    return {
        ".".join(map(str, path)): int(checksum(leaf.contiguous() if is_strided(leaf) else leaf), 16)
        for path, leaf in leaves(tree)
        if isinstance(leaf, torch.Tensor)
    }


def is_strided(leaf: torch.Tensor) -> bool:
    return is_tensor(leaf) and has_plain_memory(leaf)


def _describe(tree: Any, known: Known | None = None) -> str:
    if is_simple(tree):
        return repr(tree)
    if isinstance(tree, torch.Tensor):
        return _describe_tensor(tree, known)
    if isinstance(tree, Mapping | Set):
        items = tree.items() if isinstance(tree, Mapping) else tree
        return f"{{{','.join(sorted(_describe(item, known) for item in items))}}}"
    if isinstance(tree, list | tuple):
        return f"[{','.join(_describe(item, known) for item in tree)}]"
    if isinstance(tree, type):
        return tree.__name__
    # A type that the user has allowed. Its pickle and its repr may differ between processes.
    if hasattr(tree, "tolist"):
        return _describe(tree.tolist())
    return type(tree).__name__


def _describe_tensor(tensor: torch.Tensor, known: Known | None) -> str:
    if is_dtensor(tensor):
        return _describe(local_of(tensor))
    if not is_tensor(tensor) and (inner := inner_tensors(tensor)):
        return f"{type(tensor).__name__}{tensor.dtype}{tensor.shape}{_describe(inner)}"
    if not (has_plain_memory(tensor) and is_dense(tensor)):
        tensor, known = tensor.detach(), None  # The address of a temporary says nothing.
        if tensor.is_nested:
            return _describe(tensor.unbind())
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.layout != torch.strided and not tensor.is_mkldnn:
            sparse = tensor.to_sparse().coalesce()
            return _describe([sparse.shape, sparse.indices().contiguous(), sparse.values()])
        tensor = tensor.resolve_conj().resolve_neg()
        if not has_plain_memory(tensor):
            return f"{tensor.dtype}{tensor.shape}"
        if not is_dense(tensor):
            tensor = tensor.contiguous()
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return f"{tensor.dtype}{tensor.shape}{strides}{block_checksum(tensor, known)}"
