package inferry

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// sendJob publishes the job, in parts if the server would refuse it whole.
func (a *attempt) sendJob(ctx context.Context) (*inbox, *Error) {
	if err := a.connected(ctx); err != nil {
		return nil, err
	}
	body, err := a.nextBody()
	if err != nil {
		return nil, err
	}
	// No more than 1 MiB even where the server allows it: a link further on may not.
	limit := int(lesser(a.conn.MaxPayload(), 1<<20))
	size, subject, header := greater(1, limit-lesser(limit/4, 4096)), a.subject(), nats.Header{}
	for name, values := range a.header {
		header[name] = values
	}
	for offset := 0; ; offset += size {
		if len(body) > size {
			header.Set("Inferry-Part", fmt.Sprintf("%d/%d", offset, len(body)))
		}
		end := lesser(offset+size, len(body))
		in, err := a.request(subject, header, body[offset:end])
		if err != nil || end == len(body) {
			return in, err
		}
		if subject, err = a.nextPart(ctx, in); ctx.Err() != nil {
			return nil, interrupted()
		} else if err != nil {
			return nil, err
		}
	}
}

// nextPart returns the subject that the worker names for the next part.
func (a *attempt) nextPart(ctx context.Context, in *inbox) (string, *Error) {
	defer in.close()
	ctx, cancel := context.WithTimeout(ctx, maxSilence)
	defer cancel()
	message, frame, err := in.first(ctx)
	if err != nil {
		return "", err
	} else if isNoResponders(message) && a.isAnswered {
		return "", lost("the worker left in the middle of an upload")
	} else if isNoResponders(message) {
		return "", noWorker(a.model)
	}
	a.isAnswered = true
	if next := message.Header.Get("Inferry-Next-Part"); next != "" && isSafe(next) {
		return next, nil
	} else if frame != nil && frame.failure != nil {
		return "", frame.failure
	}
	return "", badReply("the answer to a part names no subject for the next")
}

// connected waits out an outage. What was published meanwhile would be sent when nobody wants it.
func (c *call) connected(ctx context.Context) *Error {
	for ; ctx.Err() == nil; sleep(ctx, 50*time.Millisecond) {
		switch {
		case c.conn.IsClosed():
			return unavailable("the NATS connection is closed", false)
		case c.conn.IsConnected():
			return nil
		case !c.retries.spend():
			return unavailable("no NATS server can be reached", true)
		}
	}
	return interrupted()
}

// sendControl sends a control message. The next one, or the lease, makes up for one that is lost.
func (c *Client) sendControl(control, op string) {
	if control != "" && (op == "cancel" || c.conn.IsConnected()) {
		_ = c.conn.Publish(control, []byte(`{"op":"`+op+`"}`))
	}
}

// isSafe guards the caller's connection: the library writes any subject, and the server then hangs up.
func isSafe(subject string) bool {
	return len(subject) <= 3072 && !strings.ContainsAny(subject, " \t\r\n")
}

func (c *call) subject() string {
	subject := []byte(c.Prefix + ".v1." + c.kind + ".")
	for at, b := range []byte(c.model) {
		isStrayDot := b == '.' && (at == len(c.model)-1 || subject[len(subject)-1] == '.')
		if isStrayDot || b <= ' ' || b > '~' || b == '*' || b == '>' || b == '%' {
			subject = fmt.Appendf(subject, "%%%02X", b)
		} else {
			subject = append(subject, b)
		}
	}
	return string(subject)
}
