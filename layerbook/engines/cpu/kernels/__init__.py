"""The CPU's kernels, in Numba. They know arrays, not graphs, and are imported only to compile.

Each public function takes a kernel's settings and gives it compiled; see `library.address`.
"""
