"""Kernels written in Python and compiled for the host through llvmlite.

A kernel emits LLVM IR that is specialised for the model's shapes and the host's processor. The token count is a
run-time argument. Machine code is cached by processor and by this package's code, never by weights.

    codegen/    the kernel language: vector values with operators, typed pointers, `with loop(...)`
    isa/        one class for each instruction set, with the few primitives that differ
    packed.py   quantised blocks as the products read them, generated from the descriptions in `shared/weights`
    kernels/    the kernels, as frozen values that hold their shapes
    lowering/   from a graph to a plan's steps, with one function for each op
    threads/    the process's one pool, and the native code that walks a plan

Weights are rearranged as they load, so that each SIMD lane sums one row and lanes are never added together.
`kernels/strips.py` draws that layout. Activations are rounded to int8 once for each input. A prompt's products unpack
some columns of weights once, and use them for a whole group of tokens; with few tokens they work straight from the
packed weights. Any chain of element-wise and row ops is one kernel, which can also round its result for the next
product. A whole step is one native call. The first time that a weight type's product is compiled for a processor, it is
compared with `reference`, and if it is wrong the next instruction set is used.

Same bits: a sequence's logits must not depend on its batch, on its chunks or on the thread count. So a new kernel
keeps to these rules.

- Every output is summed in one order, whatever the tile. There is no fast-math, and nothing reorders floats.
- Attention sums over positions 0 to 127, 128 to 255 and so on separately, and then combines those sums in order. It
  reads even this step's keys back from the cache, so that all are rounded alike.
- Recurrences go token by token.
"""
