package inferry

import (
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

// fleet tells whether "no responders" may only mean that a worker is not back yet.
type fleet struct {
	mu          sync.Mutex
	served      map[string]time.Time
	reconnects  uint64
	reconnected time.Time
}

func (f *fleet) noteServed(model string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.served[model] = time.Now()
}

func (f *fleet) hasServed(model string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return time.Since(f.served[model]) < time.Minute
}

// isUnsettled is true in an outage and just after it, since workers may be later to reconnect.
// Jobs call it now and then, or a reconnect of long ago would look recent at the next failure.
func (f *fleet) isUnsettled(conn *nats.Conn) bool {
	count, isConnected := conn.Stats().Reconnects, conn.IsConnected()
	f.mu.Lock()
	defer f.mu.Unlock()
	if count > f.reconnects {
		f.reconnects, f.reconnected = count, time.Now()
	}
	return !isConnected || time.Since(f.reconnected) < 3*time.Second
}
