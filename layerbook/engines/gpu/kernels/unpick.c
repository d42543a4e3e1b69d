// Put, as a gather: the "window" is those windows that hold this cell and so may have picked it.
T value = 0;
EACH_CELL if (INSIDE && CELL_OF(picked) == cell_position)
#ifdef OVERWRITE
  value = CELL_OF(x);
#else
  value += CELL_OF(x);
#endif
