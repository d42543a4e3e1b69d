// Unpooling as a gather, so that it needs no atomics: each output element visits the pooling
// windows that contain it, and takes the values of those that selected it.
T value = 0;
EACH_ELEMENT if (INSIDE && ELEMENT_OF(picked) == element_position)
#ifdef OVERWRITE
  value = ELEMENT_OF(x);
#else
  value += ELEMENT_OF(x);
#endif
