"""The CPU's kernels, in Numba. They know arrays, not graphs, and are imported only to compile.

Each public function is a factory: it takes compile-time settings and returns the compiled kernel.
`library.address` calls them.
"""
