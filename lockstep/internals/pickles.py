"""The private names that the pickles of `torch.save` refer to."""

# By module, the functions that only build a tensor, a NumPy scalar or bytes.
BUILDERS = {
    "_codecs": "encode",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2 _rebuild_tensor_v3",
    "numpy._core.multiarray": "scalar",
}
RENAMED_MODULES = {"__builtin__": "builtins", "numpy.core.multiarray": "numpy._core.multiarray"}
# It builds a tensor by another function, and then sets its class and attributes.
TENSOR_WITH_ATTRIBUTES = ("torch._tensor", "_rebuild_from_type_v2")
# They build a tensor's layout and a NumPy array, which a checkpoint can do without.
UNNEEDED_BUILDERS = ("torch.serialization._get_layout", "numpy._core.multiarray._reconstruct")
