package inferry

import (
	"context"
	"math/rand"
	"time"
)

// retries is what is left of the retry limit, for one job.
type retries struct {
	limit, left, refill, backoff time.Duration
	since                        time.Time
}

// The refill covers several outages in queues, yet a job that kills its workers ends.
func newRetries(limit time.Duration) retries {
	return retries{limit, limit, greater(limit, 3*limit), 20 * time.Millisecond, time.Now()}
}

// noteLife is for a worker that has the job, so the failures before it are over.
func (r *retries) noteLife() {
	refill := lesser(r.limit-r.left, r.refill)
	r.left, r.refill, r.since = r.left+refill, r.refill-refill, time.Now()
}

// spend counts the time since the last sign of life, and says whether any is left.
func (r *retries) spend() bool {
	r.left, r.since = greater(0, r.left-time.Since(r.since)), time.Now()
	return r.left > 0
}

// pause is random, since the callers of a lost worker all start at once.
func (r *retries) pause(askedMs uint64) (time.Duration, bool) {
	if !r.spend() || askedMs >= uint64(r.left.Milliseconds()) {
		return 0, false
	}
	// Before Go 1.20, every process has the same global seed.
	random := time.Duration(rand.NewSource(time.Now().UnixNano()).Int63())
	backoff := r.backoff - random%(r.backoff/2)
	r.backoff = lesser(2*r.backoff, 500*time.Millisecond)
	return lesser(time.Duration(askedMs)*time.Millisecond+backoff, r.left), true
}

// sleep returns false if the context ends first.
func sleep(ctx context.Context, pause time.Duration) bool {
	timed, cancel := context.WithTimeout(ctx, pause)
	defer cancel()
	<-timed.Done()
	return ctx.Err() == nil
}

func lesser[T ~int | ~int64](a, b T) T {
	if a < b {
		return a
	}
	return b
}

func greater[T ~int | ~int64](a, b T) T {
	if a > b {
		return a
	}
	return b
}
