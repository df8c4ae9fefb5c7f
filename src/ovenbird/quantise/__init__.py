"""Making quantised weights, in GGUF's standard types.

The search itself is native code, in `backends/cpu/kernels/rounding.py`. Around it:

    mixes        which type each matrix gets under a name such as Q4_K_M
    grids        what each type can hold, and its bytes
    rounding     one matrix to one type
    importance   which columns matter most, where there is no text to tell
    texts        the tokens to calibrate with
    stages       a model cut before each of its products, so that it runs without being in memory whole
    statistics   from a matrix's inputs to the order and the feedback with which to round it
    calibration  rounding a model stage by stage, towards the original's results
    journal      what a calibration has done so far, so that it can resume
    sizing       each matrix's measured harm, and the types that do the least within a size
    divergence   the measure of harm
"""
