// Reads a GEMM's operand b as a zero-padded image. With SPACED it also has zeros between its
// elements (input dilation), as the gradient of a strided convolution needs.
#define WITHIN(y, x) ((y) >= 0 && (y) < height && (x) >= 0 && (x) < width)
#ifdef SPACED
  #define IMAGE(at, y, x)                                                                \
    (WITHIN(y, x) && DIVIDE(y, down) * down == (y) && DIVIDE(x, across) * across == (x)  \
     ? LOAD_b((at) + DIVIDE(y, down) * b_row + DIVIDE(x, across) * b_column) : 0)
#else
  #define IMAGE(at, y, x) (WITHIN(y, x) ? LOAD_b((at) + (y) * b_row + (x) * b_column) : 0)
#endif
