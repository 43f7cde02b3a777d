package inferry

import (
	"context"
	"time"
)

// Attempts in a row that may start and bring nothing. The job may be what kills them.
const maxStrikes = 3

// run sends the job until the reader has its whole answer.
func (c *call) run(ctx context.Context, reader reader) error {
	if c.refusal != nil {
		return c.refusal
	}
	c.reader = reader
	timed := ctx
	if !c.deadline.IsZero() {
		// At the deadline the worker's own error, or its last frame, may be on its way.
		var cancel context.CancelFunc
		timed, cancel = context.WithDeadline(ctx, c.deadline.Add(100*time.Millisecond))
		defer cancel()
	}
	err := c.attempts(timed)
	if err == nil {
		return nil
	} else if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (c *call) attempts(ctx context.Context) *Error {
	var loss *Error // What ended the last attempt that had started.
	strikes, isFresh, canContinue, metBadToken := 0, true, true, false
	c.fleet.isUnsettled(c.conn)
	for {
		a, best := attempt{call: c}, c.seen.best
		err := a.run(ctx)
		if err == nil {
			return nil
		}
		if c.seen.best > best || a.hasStalled {
			strikes = 0
		} else if a.nextSeq > 0 && err.Code != 429 && !a.isUnanswered {
			strikes++
		}
		if a.nextSeq > 0 {
			loss = err
		}
		isFresh = isFresh && !err.isLoss && !a.isAnswered && a.control == ""
		mayRetry := err.Retryable
		switch {
		case err.Kind == kindNoWorker:
			mayRetry = !isFresh || c.fleet.isUnsettled(c.conn) || c.fleet.hasServed(c.model)
			if loss != nil { // The model exists, so what became of its worker says more.
				err = loss
			}
		case err.Kind == "unsupported" && err.Param == "resume" && loss != nil && canContinue:
			err, mayRetry, canContinue = loss, true, false
		case err.Kind == "undecodable_token": // Sampling past each would hide a wrong tokenizer.
			mayRetry, metBadToken = mayRetry && !metBadToken, true
		case err.Kind == "lease_lapsed" && !a.hasStalled && !c.hasOwnLease: // The caller may be short of CPU.
			c.lease = lesser(2*c.lease, 20*time.Second)
		}
		pause, hasTime := c.retries.pause(err.RetryAfterMs)
		isTooLate := err.RetryAfterMs > 0 && !c.deadline.IsZero() && pause >= time.Until(c.deadline)
		if !mayRetry || !hasTime || isTooLate || strikes >= maxStrikes {
			return err
		}
		if !canContinue {
			if !c.reader.restart() {
				return err
			}
			c.seen.choices, c.seen.count = map[uint32]*resumed{}, 0
		}
		if !sleep(ctx, pause) {
			return interrupted()
		}
	}
}

// passOn gives the reader a frame, unless it has had that from an earlier attempt.
func (c *call) passOn(frame *Frame) (room <-chan struct{}) {
	best := c.seen.best
	if !c.seen.add(frame) {
		return nil
	}
	if frame.Start != nil || frame.Done != nil {
		c.fleet.noteServed(c.model)
	}
	if start := frame.Start; start != nil {
		c.body["job_id"], c.body["fingerprint"] = start.ID, start.Fingerprint
		// Behind an alias there may be several models, and only this one can go on with the answer.
		if start.Model != "" {
			c.model = start.Model
			c.fleet.noteServed(c.model)
		}
	}
	if frame.Start != nil || c.seen.best > best {
		c.retries = newRetries(c.RetryLimit)
	}
	return c.reader.give(frame)
}
