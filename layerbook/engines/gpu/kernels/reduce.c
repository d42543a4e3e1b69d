// Reduces a fused expression. `workers` threads share each vector of outputs, and a thread block
// has `width` of those. A long reduction is split into parts of `chunk` items, each with its own
// partial output. The lanes are either OUTPUTS outputs, or items of a single one.
#define FIRST(array) (kept_##array + item_##array)
#define AT(array) IN_LANE(array)
#define EACH_OUTPUT UNROLL for (int lane = 0; lane < OUTPUTS; lane++)
#if defined(Max)
  #define NEUTRAL LOWEST
  #define JOIN(a, b) a = LARGER(a, b)
#elif defined(Product)
  #define NEUTRAL 1
  #define JOIN(a, b) a *= (b)
#else
  #define NEUTRAL 0
  #define JOIN(a, b) a += (b)
#endif

KERNEL run(PARAMETERS) {
  SHARED T totals[OUTPUTS][THREADS];
  START
  // Neighbouring threads read neighbouring elements, whether those are reduced or kept.
  const int worker = adjacent ? THREAD % workers : THREAD / width, apart = adjacent ? 1 : width;
  const I index = GROUP * width + (adjacent ? THREAD / workers : THREAD % width);
  WALK_kept(min(index, kept_count - 1))
  const I stop = index < kept_count ? min((kept_part + 1) * chunk, item_count) : 0;
  T total[LANES];
  EACH_LANE total[lane] = NEUTRAL;
  for (I i = kept_part * chunk + worker; i < stop; i += workers) {
    WALK_item(i)
    FETCH_OPERANDS
    EACH_LANE {
      EXPRESSION
      JOIN(total[lane], result);
    }
  }
  UNROLL for (int lane = OUTPUTS; lane < LANES; lane++) JOIN(total[0], total[lane]);
  EACH_OUTPUT totals[lane][THREAD] = total[lane];
  BARRIER();
  if (worker < 16) EACH_OUTPUT {
    for (int i = 16; worker + i < workers; i += 16)
      JOIN(total[lane], totals[lane][THREAD + i * apart]);
    totals[lane][THREAD] = total[lane];
  }
  BARRIER();
  if (worker == 0 && index < kept_count) EACH_OUTPUT {
    for (int i = 1; i < 16 && i < workers; i++) JOIN(total[lane], totals[lane][THREAD + i * apart]);
    STORE_out(kept_out + lane * out_apart, total[lane] / divisor);
  }
}
