package inferry

import (
	"context"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	maxSilence      = 3 * time.Second
	replayWait      = time.Second
	maxFruitless    = 3       // Replays in a row that may meet the same gap.
	renewAfterBytes = 4 << 20 // A worker slows a stream that has sent 15 MiB since the last renew.
)

// attempt is one sending of a job: it reads the frames in order, fills gaps and renews the lease.
type attempt struct {
	*call
	control      string
	nextSeq      uint64
	room         <-chan struct{} // Set while the reader is full.
	isAnswered   bool            // The latest inbox has had something from a worker.
	isUnanswered bool            // The worker is silent but still on the bus: paused or cut off, not dead.
	hasStalled   bool
}

func (a *attempt) run(ctx context.Context) *Error {
	in, err := a.sendJob(ctx)
	if err != nil {
		return err
	}
	err = a.read(ctx, in, maxSilence)
	for fruitless := 0; err != nil && err.isLoss && a.control != "" && fruitless < maxFruitless; {
		from := a.nextSeq
		if a.room != nil {
			select {
			case <-a.room:
			case <-ctx.Done():
			}
			a.room, a.hasStalled = nil, true
			a.retries.noteLife()
		}
		outcome, isGone := a.replay(ctx)
		if isGone {
			break
		}
		if err, fruitless = outcome, fruitless+1; a.nextSeq > from || err == nil || err.Message == silent {
			fruitless = 0
		}
	}
	if err != nil {
		a.sendControl(a.control, "cancel")
	}
	return err
}

// replay reads on from a fresh inbox, unless the worker is gone or no longer has the frames.
func (a *attempt) replay(ctx context.Context) (err *Error, isGone bool) {
	// It doubles, so that a worker that is only slow is not given up again and again.
	wait := greater(replayWait, lesser(replayWait<<lesser(a.givenUp, 3), a.retries.left/4))
	for {
		if err := a.connected(ctx); err != nil {
			return err, false
		}
		in, err := a.request(a.control, nil, fmt.Appendf(nil, `{"op":"replay","from":%d}`, a.nextSeq))
		if err != nil {
			return err, false
		}
		if err = a.read(ctx, in, wait); err == nil || a.isAnswered || ctx.Err() != nil {
			return err, err != nil && err.Kind == "replay_gone"
		}
		if err.isLoss { // A wait of the client's own choosing does not count.
			a.retries.since = a.retries.since.Add(wait - replayWait)
		}
		if !a.fleet.isUnsettled(a.conn) || !a.retries.spend() {
			if a.isUnanswered = err.isLoss; err.isLoss && a.nextSeq > 0 {
				a.givenUp++
			}
			return err, true
		}
		wait = replayWait
		sleep(ctx, 200*time.Millisecond)
	}
}

// read closes the inbox, so that the worker sees that nobody listens there.
func (a *attempt) read(ctx context.Context, in *inbox, wait time.Duration) *Error {
	a.isAnswered = false
	heard, unrenewed := time.Now(), 0
	silence, renewal := time.NewTimer(wait), time.NewTicker(lesser(a.lease/3, time.Second))
	defer func() {
		silence.Stop()
		renewal.Stop()
		if ctx.Err() != nil && a.control == "" {
			go a.cancelUnnamed(in)
		} else {
			in.close()
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return interrupted()
		case <-renewal.C:
			a.fleet.isUnsettled(a.conn)
			a.sendControl(a.control, "renew")
		case <-silence.C:
			if time.Since(heard) >= wait {
				return in.silence()
			}
			silence.Reset(wait - time.Since(heard))
		case message := <-in.messages:
			isDone, err := a.take(message)
			if isDone || err != nil {
				return err
			} else if !a.isAnswered {
				continue
			}
			heard, wait = time.Now(), maxSilence
			// Before start, a worker that doubts whether the caller is still there waits for this.
			if unrenewed += len(message.Data); a.nextSeq == 0 || unrenewed >= renewAfterBytes {
				unrenewed = 0
				a.sendControl(a.control, "renew")
			}
		}
	}
}

func (a *attempt) take(message *nats.Msg) (isDone bool, err *Error) {
	if isNoResponders(message) {
		return false, noWorker(a.model)
	}
	if len(message.Data) == 0 { // It comes after the last frame, so that one is lost.
		a.isAnswered = true
		return false, lost(gap)
	}
	frame, err := decode(message.Data)
	if frame == nil {
		a.isAnswered = a.isAnswered || err != nil
		return false, err
	}
	if a.isAnswered = true; frame.control != "" {
		a.control = frame.control
	}
	if frame.Seq > a.nextSeq {
		return false, lost(gap)
	} else if frame.failure != nil {
		return false, frame.failure
	}
	a.retries.noteLife()
	if frame.Seq < a.nextSeq || frame.Type == "ping" {
		return false, nil
	}
	a.nextSeq++
	isDone = frame.Done != nil
	if a.room = a.passOn(frame); a.room != nil && !isDone {
		return false, lost("the reader fell behind")
	}
	return isDone, nil
}

// cancelUnnamed is for a queued job, which names its control subject only with its first ping.
func (c *Client) cancelUnnamed(in *inbox) {
	defer in.close()
	ctx, cancel := context.WithTimeout(context.Background(), maxSilence)
	defer cancel()
	if _, frame, _ := in.first(ctx); frame != nil {
		c.sendControl(frame.control, "cancel")
	}
}
