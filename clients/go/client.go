// Package inferry sends jobs to inferry's workers over NATS, and recovers an answer when its
// worker or a NATS server is lost.
package inferry

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
)

// Client is safe for concurrent use. Set its fields before the first call.
type Client struct {
	Prefix     string        // The start of the fleet's subjects; "llm" by default.
	Tenant     string        // Whose the jobs are; none by default.
	RetryLimit time.Duration // How long a job that makes no progress is sent again; 30 s by default.

	conn  *nats.Conn
	fleet *fleet
}

// New returns a client on the caller's connection, which it never closes.
func New(conn *nats.Conn) *Client {
	known := &fleet{served: map[string]time.Time{}, reconnects: conn.Stats().Reconnects}
	return &Client{Prefix: "llm", RetryLimit: 30 * time.Second, conn: conn, fleet: known}
}

// Job holds a job's fields under their JSON names, such as "messages" and "max_tokens".
type Job map[string]any

// Chat returns a chat's whole answer.
func (c *Client) Chat(ctx context.Context, model string, job Job) (*Answer, error) {
	return c.newCall(ctx, "chat", model, job).answer(ctx)
}

// Complete returns a completion's whole answer.
func (c *Client) Complete(ctx context.Context, model string, job Job) (*Answer, error) {
	return c.newCall(ctx, "completion", model, job).answer(ctx)
}

// Embed returns a vector for each input.
func (c *Client) Embed(ctx context.Context, model string, job Job) (*Answer, error) {
	return c.newCall(ctx, "embedding", model, job).answer(ctx)
}

// StreamChat starts a chat. The caller must close the stream.
func (c *Client) StreamChat(ctx context.Context, model string, job Job) *Stream {
	return c.newCall(ctx, "chat", model, job).stream(ctx)
}

// StreamComplete starts a completion. The caller must close the stream.
func (c *Client) StreamComplete(ctx context.Context, model string, job Job) *Stream {
	return c.newCall(ctx, "completion", model, job).stream(ctx)
}

// StreamEmbed starts an embedding job, whose vectors come in any order. The caller must close the stream.
func (c *Client) StreamEmbed(ctx context.Context, model string, job Job) *Stream {
	return c.newCall(ctx, "embedding", model, job).stream(ctx)
}

type traceKey struct{}

// WithTrace returns a context whose calls carry these W3C trace headers. tracestate may be empty.
func WithTrace(ctx context.Context, traceparent, tracestate string) context.Context {
	return context.WithValue(ctx, traceKey{}, [2]string{traceparent, tracestate})
}
