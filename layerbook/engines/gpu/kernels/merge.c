// One pass of a stable merge sort of each row's positions, in which only the first `count` of a
// sorted run are kept. Each thread finds its entry's rank in the neighbouring run by bisection.
#ifdef FIRST_PASS
  #define POSITION(i) (i)
#else
  #define POSITION(i) ((I)LOAD_runs(row + (i)))
#endif
#ifdef DESCENDING
  #define PRECEDES(a, b) BEATS(a, b)
#else
  #define PRECEDES(a, b) BEATS(b, a)
#endif

KERNEL run(PARAMETERS) {
  START
  const I thread = GROUP * THREADS + THREAD;
  if (thread >= size) return;
  const I i = thread % length, row = thread - i, rank = i & (width - 1), own = i - rank;
  if (rank >= count) return;
  const I position = POSITION(i), other = own ^ width;
  const T value = LOAD_x(row + position);
  I low = 0, high = min(min(width, count), length - other);
  while (low < high) {
    const I middle = (low + high) / 2;
    const T theirs = LOAD_x(row + POSITION(other + middle));
    if (other < own ? !PRECEDES(value, theirs) : PRECEDES(theirs, value)) low = middle + 1;
    else high = middle;
  }
  STORE_out(row + min(own, other) + rank + low, position);
}
