"""Making quantised weights, in GGUF's standard types.

The search itself is native code, in `backends/cpu/kernels/rounding.py`. Around it:

    mixes        which type each matrix gets under a name such as Q4_K_M
    grids        what each type can hold, and its bytes
    rounding     one matrix to one type
    importance   which columns matter most, where there is no text to tell
"""
