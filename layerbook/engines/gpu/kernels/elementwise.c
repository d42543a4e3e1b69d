// Each thread computes ELEMENTS outputs: the included body sets `value`, and EXPRESSION applies the
// epilogue. All loads come before any store, which keeps enough in flight to saturate memory.
#define AT(array) element_##array

KERNEL run(PARAMETERS) {
  START
  const I start = GROUP * (THREADS * ELEMENTS) + THREAD;
  if (start >= element_count) return;
  RESULT results[ELEMENTS];
  I places[ELEMENTS];
  UNROLL for (int i = 0; i < ELEMENTS; i++) {
    WALK_element(min(start + i * THREADS, element_count - 1))
#include "body"
    EXPRESSION
    results[i] = result;
    places[i] = element_out;
  }
  UNROLL for (int i = 0; i < ELEMENTS; i++)
    if (start + i * THREADS < element_count) STORE_out(places[i], results[i]);
}
