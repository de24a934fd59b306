/* Whether strided tensors share a byte. Interleaved slices of one buffer do not. */

typedef struct {
  int64_t step, low, high; /* Contributes step * i bytes, for any i from low to high. */
} Term;

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

/* Whether the terms, largest step first, can add up to a value from low to high. A search that
   runs out of budget answers yes; layouts that come from slicing need only a few steps. */
static bool reaches(const Term *terms, int count, int64_t low, int64_t high, int *budget) {
  if (count == 0) return low <= 0 && 0 <= high;
  int64_t least = 0, most = 0, step = terms->step, divisor = step;
  for (int i = 1; i < count; i++) {
    least += terms[i].step * terms[i].low;
    most += terms[i].step * terms[i].high;
    divisor = gcd(divisor, terms[i].step);
  }
  if (floor_div(high, divisor) * divisor < low) return false;
  int64_t first = -floor_div(most - low, step), last = floor_div(high - least, step);
  for (int64_t i = first > terms->low ? first : terms->low; i <= last && i <= terms->high; i++)
    if (--*budget < 0 || reaches(terms + 1, count - 1, low - i * step, high - i * step, budget))
      return true;
  return false;
}

/* Keeps the terms sorted, with one for each step. */
static int add_term(Term *terms, int count, int64_t step, int64_t low, int64_t high) {
  if (step == 0) return count;
  Term term = step > 0 ? (Term){step, low, high} : (Term){-step, -high, -low};
  int at = 0;
  while (at < count && terms[at].step > term.step) at++;
  if (at < count && terms[at].step == term.step) {
    terms[at].low += term.low;
    terms[at].high += term.high;
    return count;
  }
  memmove(terms + at + 1, terms + at, (count - at) * sizeof(Term));
  terms[at] = term;
  return count + 1;
}

typedef struct {
  int64_t address, itemsize, begin, end; /* begin == end when there is no element. */
  int rank;
  int64_t sizes[4], steps[4];
} Region;

enum { SEARCH_BUDGET = 1 << 20 };

static bool overlaps(const Region *a, const Region *b) {
  if (a->begin == a->end || b->begin == b->end || a->end <= b->begin || b->end <= a->begin)
    return false;
  Term terms[8];
  int count = 0, budget = SEARCH_BUDGET;
  for (int i = 0; i < a->rank; i++) count = add_term(terms, count, a->steps[i], 0, a->sizes[i] - 1);
  for (int i = 0; i < b->rank; i++) count = add_term(terms, count, b->steps[i], 1 - b->sizes[i], 0);
  int64_t gap = b->address - a->address;
  return reaches(terms, count, gap - a->itemsize + 1, gap + b->itemsize - 1, &budget);
}

/* Whether each step clears everything that the smaller steps reach. Nearly always so. */
static bool nested(const Region *r) {
  for (int i = 0; i < r->rank; i++) {
    int64_t reach = 0;
    for (int j = 0; j < r->rank; j++)
      if (j != i && llabs(r->steps[j]) <= llabs(r->steps[i]))
        reach += llabs(r->steps[j]) * (r->sizes[j] - 1);
    if (r->sizes[i] > 1 && llabs(r->steps[i]) <= reach) return false;
  }
  return true;
}

static bool overlaps_itself(const Region *r) {
  if (r->begin == r->end || nested(r)) return false;
  /* Two indices that first differ on axis i. */
  for (int i = 0; i < r->rank; i++) {
    if (r->sizes[i] == 1) continue;
    Term terms[4];
    int count = add_term(terms, 0, r->steps[i], 1, r->sizes[i] - 1), budget = SEARCH_BUDGET;
    for (int j = i + 1; j < r->rank; j++)
      count = add_term(terms, count, r->steps[j], 1 - r->sizes[j], r->sizes[j] - 1);
    if (reaches(terms, count, 0, 0, &budget)) return true;
  }
  return false;
}

/* Where axes 1 and 3 have one step, they are a window that slides along a single axis. */
static Region without_sliding(Region r) {
  if (r.steps[1] == r.steps[3]) {
    r.sizes[1] += r.sizes[3] - 1;
    r.sizes[3] = 1;
  }
  return r;
}

static bool identical(const Region *a, const Region *b) {
  return a->address == b->address && a->itemsize == b->itemsize &&
         !memcmp(a->steps, b->steps, a->rank * sizeof(int64_t));
}
