package inferry

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"strings"
	"time"
	"unicode"

	"github.com/nats-io/nats.go"
)

const maxJobBytes = 32 << 20

var validPrefix = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*$`)
var printable = regexp.MustCompile(`^[\t -~]+$`)

// call is one job, through all its attempts.
type call struct {
	*Client
	kind, model string
	header      nats.Header
	body        map[string]any
	refusal     *Error // Why it can't be sent at all.
	deadline    time.Time
	lease       time.Duration
	hasOwnLease bool

	reader  reader
	seen    seen
	retries retries
	givenUp int // Workers that ran the job, and were taken for dead on their silence alone.
}

type reader interface {
	// give returns nil, or if the reader is full a channel that closes when it has room.
	give(*Frame) (room <-chan struct{})
	// restart takes back the choices so far, if that can be done.
	restart() bool
}

// newCall copies the job, so the caller may change it afterwards.
func (c *Client) newCall(ctx context.Context, kind, model string, job Job) *call {
	it := &call{Client: c, kind: kind, model: model, header: nats.Header{}, lease: 5 * time.Second}
	it.seen.choices, it.retries = map[uint32]*resumed{}, newRetries(c.RetryLimit)
	trace, _ := ctx.Value(traceKey{}).([2]string)
	for name, value := range map[string]string{"traceparent": trace[0], "tracestate": trace[1], "Inferry-Tenant": c.Tenant} {
		// A trace often comes from outside, and one that a header can't carry should not fail the job.
		if value != "" && (name == "Inferry-Tenant" || len(value) <= 1024 && printable.MatchString(value)) {
			it.header.Set(name, value)
		}
	}
	switch {
	case !validPrefix.MatchString(c.Prefix):
		it.refusal = invalid("a prefix has letters, digits, - and _, in words joined by dots")
	case strings.TrimSpace(c.Tenant) != c.Tenant || strings.IndexFunc(c.Tenant, unicode.IsControl) >= 0:
		it.refusal = invalid("a tenant's name has no control characters, and no space at either end")
	case model == "" || !isSafe(it.subject()):
		it.refusal = noWorker(model)
	default:
		it.refusal = it.setBody(job)
	}
	return it
}

func (c *call) setBody(job Job) *Error {
	c.body = map[string]any{}
	var timeoutMs, size int64
	var leaseMs *int64
	var resume []resumed
	own := map[string]any{"timeout_ms": &timeoutMs, "lease_ms": &leaseMs, "resume": &resume}
	for name, value := range job {
		data, err := encode(value)
		if err == nil && own[name] != nil {
			err = json.Unmarshal(data, own[name])
		}
		if err != nil {
			refusal := invalid(name + ": " + err.Error())
			refusal.Param = name
			return refusal
		}
		c.body[name] = json.RawMessage(data)
		size += int64(len(name) + len(data))
	}
	if size > maxJobBytes {
		return &Error{Code: 413, Kind: "too_large", Message: fmt.Sprintf("the job has %d bytes, of %d allowed", size, maxJobBytes)}
	}
	// The subject names the model, and a server may map that to another's.
	delete(c.body, "model")
	c.body["stream"] = true
	if timeoutMs > 0 && timeoutMs <= math.MaxUint32 {
		c.deadline = time.Now().Add(time.Duration(timeoutMs) * time.Millisecond)
	}
	if c.hasOwnLease = leaseMs != nil; c.hasOwnLease && *leaseMs > 0 {
		c.lease = time.Duration(lesser(*leaseMs, 5000)) * time.Millisecond
	}
	for i := range resume {
		resume[i].isBegun, c.seen.choices[resume[i].Index] = true, &resume[i]
	}
	return nil
}

// nextBody writes the job for one more attempt.
func (c *call) nextBody() ([]byte, *Error) {
	if !c.deadline.IsZero() {
		if time.Until(c.deadline) <= 0 {
			return nil, interrupted()
		}
		c.body["timeout_ms"] = greater(1, time.Until(c.deadline).Milliseconds())
	}
	if !c.hasOwnLease {
		c.body["lease_ms"] = c.lease.Milliseconds()
	}
	if c.seen.nextSeq > 0 {
		c.body["resume"] = c.seen.nextAttempt()
	}
	body, err := encode(c.body)
	if err != nil {
		return nil, invalid(err)
	}
	return body, nil
}
