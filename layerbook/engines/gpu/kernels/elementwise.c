// Each thread computes ELEMENTS vectors of outputs: the included body sets `value`, and EXPRESSION
// applies the epilogue. All loads come before any store, which keeps enough in flight to saturate
// memory.
#define FIRST(array) element_##array
#define AT(array) IN_LANE(array)

KERNEL run(PARAMETERS) {
  START
  const I start = GROUP * (THREADS * ELEMENTS) + THREAD;
  if (start >= element_count) return;
  RESULT results[ELEMENTS][LANES];
  I places[ELEMENTS];
  UNROLL for (int i = 0; i < ELEMENTS; i++) {
    WALK_element(min(start + i * THREADS, element_count - 1))
    FETCH_OPERANDS
#include "body"
    EACH_LANE {
      EXPRESSION
      results[i][lane] = result;
    }
    places[i] = element_out;
  }
  UNROLL for (int i = 0; i < ELEMENTS; i++)
    if (start + i * THREADS < element_count) PUT_out(places[i], results[i])
}
