// Reduces a fused expression. `lanes` threads share each output, and a thread block has `width`
// outputs. A long reduction is split into parts of `chunk` items, each with its own partial output.
#define AT(array) (kept_##array + item_##array)
#if defined(Max)
  #define NEUTRAL LOWEST
  #define JOIN(a, b) LARGER(a, b)
#elif defined(Product)
  #define NEUTRAL 1
  #define JOIN(a, b) ((a) * (b))
#else
  #define NEUTRAL 0
  #define JOIN(a, b) ((a) + (b))
#endif

KERNEL run(PARAMETERS) {
  SHARED T totals[THREADS];
  START
  // Neighbouring threads read neighbouring elements, whether those are reduced or kept.
  const int lane = adjacent ? THREAD % lanes : THREAD / width, apart = adjacent ? 1 : width;
  const I index = GROUP * width + (adjacent ? THREAD / lanes : THREAD % width);
  WALK_kept(min(index, kept_count - 1))
  const I stop = index < kept_count ? min((kept_part + 1) * chunk, item_count) : 0;
  T total = NEUTRAL;
  for (I i = kept_part * chunk + lane; i < stop; i += lanes) {
    WALK_item(i)
    EXPRESSION
    total = JOIN(total, result);
  }
  totals[THREAD] = total;
  BARRIER();
  if (lane < 16) {
    for (int i = 16; lane + i < lanes; i += 16) total = JOIN(total, totals[THREAD + i * apart]);
    totals[THREAD] = total;
  }
  BARRIER();
  if (lane == 0 && index < kept_count) {
    for (int i = 1; i < 16 && i < lanes; i++) total = JOIN(total, totals[THREAD + i * apart]);
    STORE_out(kept_out, total / divisor);
  }
}
