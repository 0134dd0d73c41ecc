"""The torch functions that a loop may use, by what they do. `x.add_` and `x += y` are "add"."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What the recorder must know.
CHOICES = _names("topk sort argsort argmax max")
SIZES = _names("shape size numel nelement len")
NUMBERS = _names("item tolist numpy")
# By these Python gets a bare value.
ESCAPES = _names("__index__ __int__ __float__ __format__ __hash__ __round__ __ceil__ __floor__")
RAGGED = _names("nonzero argwhere unique unique_consecutive bincount masked_select")
METADATA = _names(
    "dtype ndim dim ndimension layout requires_grad is_floating_point is_complex is_nested "
    "is_sparse element_size itemsize grad _set_grad_enabled _has_compatible_shallow_copy_type"
)
ZEROS = _names("zeros zeros_like new_zeros")
FILLS = ZEROS | _names("empty empty_like new_empty ones ones_like new_ones full full_like new_full")
# These take only a shape, a dtype or a device from their second argument.
IMITATIONS = _names("to type_as view_as reshape_as expand_as")

# Moving values about.
CASTS = _names("to type type_as float half bfloat16 long int bool cpu cuda")
SPLITS = _names("split split_with_sizes tensor_split chunk unbind narrow select")
GATHERS = (CASTS | SPLITS) | _names(
    "getitem view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute "
    "transpose swapaxes movedim t T mT expand expand_as contiguous clone detach data index_select "
    "gather take_along_dim masked_select cat concat concatenate stack repeat repeat_interleave"
)
SCATTERS = _names("setitem copy index_copy index_put scatter")
ACCUMULATIONS = _names("index_add scatter_add scatter_reduce")
PRODUCTS = _names("linear matmul mm bmm addmm einsum")

# Integer arithmetic with no threshold of its own, unlike `clamp`.
COMPARISONS = _names("eq ne lt le gt ge")
SHIFTS = _names("add sub")
DIVISIONS = _names("floordiv div mod")
COUNTS = _names("sum cumsum bincount histc count_nonzero")
ARITHMETIC = SHIFTS | DIVISIONS | _names("mul neg max min amax amin diff")
LOGIC = _names("__bool__ any all invert and or logical_not logical_and logical_or where")
PLUMBING = frozenset().union(
    *(SIZES, NUMBERS, ESCAPES, RAGGED, FILLS, GATHERS, SCATTERS, ACCUMULATIONS),
    *(COMPARISONS, COUNTS, ARITHMETIC, LOGIC),
    _names("one_hot sort argsort argmax __contains__ arange tensor pad zero"),
)

_OPERATORS = _names("add sub mul truediv floordiv mod pow matmul and or")
_SYNONYMS = {
    **{f"__{prefix}{name}__": name for name in _OPERATORS for prefix in ("", "r", "i")},
    **{f"__{name}__": name for name in COMPARISONS | _names("getitem setitem len neg invert")},
    **dict(greater="gt", greater_equal="ge", less="lt", less_equal="le", not_equal="ne"),
    **dict(multiply="mul", floor_divide="floordiv", remainder="mod", truediv="div"),
    **dict(__truediv__="div", __itruediv__="div", __rtruediv__="rdiv", __rmatmul__="rmatmul"),
    **dict(bitwise_and="and", bitwise_or="or", bitwise_not="invert"),
}


def plain_name(name: str) -> str:
    name = name if name.endswith("__") else name.removesuffix("_")
    return _SYNONYMS.get(name, name)
