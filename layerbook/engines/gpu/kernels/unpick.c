// Put, as a gather: the "window" is those windows that hold this cell and so may have picked it.
T value = 0;
EACH_ELEMENT if (INSIDE && ELEMENT_OF(picked) == element_position)
#ifdef OVERWRITE
  value = ELEMENT_OF(x);
#else
  value += ELEMENT_OF(x);
#endif
