"""One GPU engine, whose kernels run through CuPy or PyOpenCL. `probe` creates it."""
