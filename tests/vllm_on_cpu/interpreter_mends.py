"""Two places where vLLM's kernels trip Triton's interpreter, though they compile."""

from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

run, store = InterpretedFunction.run, InterpreterBuilder.create_masked_store


def run_with_harmless_grid(kernel, *args, grid, **keywords):
    """One grid writes to the arguments that it is shown, which only the interpreter then launches with."""
    return run(kernel, *args, grid=(lambda named: grid({**named})) if callable(grid) else grid, **keywords)


def store_with_boolean_mask(builder, pointers, value, mask, *rest):
    """A comparison of scalars is broadcast as integers."""
    return store(builder, pointers, value, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)


def install():
    InterpretedFunction.run, InterpreterBuilder.create_masked_store = run_with_harmless_grid, store_with_boolean_mask
