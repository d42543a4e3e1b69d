// Unpooling as a gather, so that it needs no atomics: each output element visits the pooling
// windows that contain it, and takes the values of those that selected it.
T values[LANES] = {0};
#ifdef OVERWRITE
  EACH_ELEMENT(if (PICKED == AT(position)) value = v;)
#else
  EACH_ELEMENT(if (PICKED == AT(position)) value += v;)
#endif
