// Each thread makes CELLS cells of the output: a body works out `value`, and the formula finishes
// it. All are loaded before any is stored, which keeps enough loads in flight to fill the bus.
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
    FORMULA
    results[i] = result;
    places[i] = element_out;
  }
  UNROLL for (int i = 0; i < ELEMENTS; i++)
    if (start + i * THREADS < element_count) STORE_out(places[i], results[i]);
}
