"""One GPU engine, whose kernels run through CuPy or PyOpenCL. `probe` is the way in."""
