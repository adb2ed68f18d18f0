"""Loads oneDNN's C API through cffi, turns its statuses into errors, and makes its handles free themselves."""

from functools import cache
from typing import Any

from sycl_backend import libraries
from sycl_backend.errors import Error, OutOfMemory

_DECLARATIONS = """
typedef struct {
    size_t id; int ndims; int64_t dims[12]; int data_type; int property; int layout_type; int64_t strides[12];
} logical_tensor;
typedef struct { int arg; void *memory; } exec_arg;
const char *dnnl_status2str(int);
int dnnl_set_primitive_cache_capacity(int);
int dnnl_graph_set_compiled_partition_cache_capacity(int);
int dnnl_sycl_interop_engine_create(void **, void *device, void *context);
int dnnl_engine_destroy(void *);
int dnnl_sycl_interop_stream_create(void **, void *engine, void *queue);
int dnnl_stream_wait(void *);
int dnnl_stream_destroy(void *);
int dnnl_memory_desc_create_with_strides(void **, int ndims, const int64_t *dims, int type, const int64_t *strides);
int dnnl_memory_desc_destroy(void *);
size_t dnnl_memory_desc_get_size(void *);
int dnnl_memory_create(void **, void *description, void *engine, void *data);
int dnnl_memory_destroy(void *);
int dnnl_post_ops_create(void **);
int dnnl_post_ops_destroy(void *);
int dnnl_post_ops_append_binary(void *, int algorithm, void *description);
int dnnl_post_ops_append_sum(void *, float scale, int32_t zero_point, int type);
int dnnl_primitive_attr_create(void **);
int dnnl_primitive_attr_destroy(void *);
int dnnl_primitive_attr_set_deterministic(void *, int);
int dnnl_primitive_attr_set_fpmath_mode_v2(void *, int mode, int apply_to_int);
int dnnl_primitive_attr_set_post_ops(void *, void *post_ops);
int dnnl_primitive_attr_set_scales(void *, int arg, int mask, int ndims, const int64_t *groups, int type);
int dnnl_primitive_attr_set_scratchpad_mode(void *, int mode);
int dnnl_matmul_primitive_desc_create(void **, void *engine, void *source, void *weights, void *bias, void *result,
                                      void *attributes);
int dnnl_primitive_desc_destroy(void *);
int dnnl_primitive_desc_query(void *, int what, int index, void *answer);
void *dnnl_primitive_desc_query_md(void *, int what, int index);
int dnnl_primitive_create(void **, void *description);
int dnnl_primitive_destroy(void *);
int dnnl_primitive_execute(void *, void *stream, int count, const exec_arg *);
int dnnl_graph_logical_tensor_init_with_dims(logical_tensor *, size_t id, int type, int32_t ndims, const int64_t *dims,
                                             int layout, int property);
int dnnl_graph_op_create(void **, size_t id, int kind, const char *name);
int dnnl_graph_op_destroy(void *);
int dnnl_graph_op_add_input(void *, const logical_tensor *);
int dnnl_graph_op_add_output(void *, const logical_tensor *);
int dnnl_graph_op_set_attr_bool(void *, int name, const uint8_t *, size_t);
int dnnl_graph_op_set_attr_s64(void *, int name, const int64_t *, size_t);
int dnnl_graph_op_set_attr_str(void *, int name, const char *, size_t);
int dnnl_graph_graph_create(void **, int engine_kind);
int dnnl_graph_graph_destroy(void *);
int dnnl_graph_add_op(void *, void *op);
int dnnl_graph_graph_finalize(void *);
int dnnl_graph_graph_filter(void *, int policy);
int dnnl_graph_graph_get_partition_num(void *, size_t *);
int dnnl_graph_graph_get_partitions(void *, size_t, void **);
int dnnl_graph_partition_destroy(void *);
int dnnl_graph_partition_is_supported(void *, uint8_t *);
int dnnl_graph_partition_get_input_ports_num(void *, size_t *);
int dnnl_graph_partition_get_input_ports(void *, size_t, logical_tensor *);
int dnnl_graph_partition_get_output_ports_num(void *, size_t *);
int dnnl_graph_partition_get_output_ports(void *, size_t, logical_tensor *);
int dnnl_graph_compiled_partition_create(void **, void *partition);
int dnnl_graph_compiled_partition_destroy(void *);
int dnnl_graph_partition_compile(void *, void *compiled, size_t, const logical_tensor **, size_t,
                                 const logical_tensor **, void *engine);
int dnnl_graph_compiled_partition_get_scratchpad_logical_tensor(void *, logical_tensor *);
int dnnl_graph_tensor_create(void **, const logical_tensor *, void *engine, void *data);
int dnnl_graph_tensor_destroy(void *);
int dnnl_graph_sycl_interop_compiled_partition_execute_v2(void *, void *stream, size_t, void **, size_t, void **,
                                                          void *scratchpad, void *dependencies, void *event);
"""
_DNNL_OUT_OF_MEMORY = 1
# oneDNN keeps this many compiled attention shapes, so that memory stays flat over prompts of any lengths.
COMPILED_SHAPES = 16


@cache
def _load() -> tuple[Any, Any]:
    """Load oneDNN. Return the `cffi.FFI` that knows its types, and its functions."""
    import cffi

    ffi = cffi.FFI()
    ffi.cdef(_DECLARATIONS)
    return ffi, ffi.dlopen(libraries.load_dependencies("onednn"))


class Library:
    """Calls oneDNN's functions by their names without `dnnl_`. A failed call raises an error that ends in `remedy`."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self.ffi, self._functions = _load()
        self.limit_caches(COMPILED_SHAPES)

    def limit_caches(self, n_shapes: int) -> None:
        """Set the size of oneDNN's own caches. It drops at once what they hold beyond that."""
        self.call("graph_set_compiled_partition_cache_capacity", n_shapes)
        self.call("set_primitive_cache_capacity", 8 * n_shapes)

    def call_unchecked(self, name: str, *arguments: Any) -> Any:
        """Call a function, and return its result as it is."""
        return getattr(self._functions, f"dnnl_{name}")(*arguments)

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function that returns a status, and raise unless it succeeded."""
        status = self.call_unchecked(name, *arguments)
        if status:
            cause = self.ffi.string(self._functions.dnnl_status2str(status)).decode()
            error_class = OutOfMemory if status == _DNNL_OUT_OF_MEMORY else Error
            raise error_class(f"oneDNN failed in {name} ({cause}); {self._remedy}")

    def get(self, name: str, c_type: str, handle: Any) -> Any:
        """Call a getter that takes `handle` and a pointer to a `c_type`, and return what it wrote there."""
        answer = self.ffi.new(f"{c_type} *")
        self.call(name, handle, answer)
        return answer[0]

    def take_ownership(self, kind: str, handle: Any) -> Any:
        """Return a handle that calls dnnl_`kind`_destroy when it is collected."""
        return self.ffi.gc(handle, getattr(self._functions, f"dnnl_{kind}_destroy"))

    def create(self, kind: str, *arguments: Any, suffix: str = "") -> Any:
        """Call dnnl_`kind`_create`suffix`, and return the new handle, which frees itself."""
        handle = self.ffi.new("void **")
        self.call(f"{kind}_create{suffix}", handle, *arguments)
        # The destroy functions are named without these prefixes.
        base_kind = kind.removeprefix("sycl_interop_").removeprefix("matmul_")
        return self.take_ownership(base_kind, handle[0])

    def pointer(self, address: int) -> Any:
        return self.ffi.cast("void *", address)


def clear_library_caches() -> None:
    """Have oneDNN drop the kernels that it has compiled, unless it was never loaded."""
    if _load.cache_info().currsize:
        library().limit_caches(0)
        library().limit_caches(COMPILED_SHAPES)


@cache
def library(remedy: str = "use --attn tiled") -> Library:
    """Return oneDNN, which loads on first use. `remedy` tells the user how to do without it if a call fails."""
    return Library(remedy)
