package inferry

import (
	"context"
	"errors"
	"net"
	"strings"

	"github.com/nats-io/nats.go"
)

// inbox gets the answers to one message.
type inbox struct {
	conn         *nats.Conn
	subscription *nats.Subscription
	messages     chan *nats.Msg
	closed       chan struct{}
}

// request publishes one message, with a fresh inbox as its reply subject.
func (c *Client) request(subject string, header nats.Header, body []byte) (*inbox, *Error) {
	in := &inbox{conn: c.conn, messages: make(chan *nats.Msg), closed: make(chan struct{})}
	reply := c.conn.NewInbox()
	var err error
	in.subscription, err = c.conn.Subscribe(reply, func(message *nats.Msg) {
		select {
		case in.messages <- message:
		case <-in.closed:
		}
	})
	if err == nil {
		if err = c.conn.PublishMsg(&nats.Msg{Subject: subject, Reply: reply, Header: header, Data: body}); err == nil {
			return in, nil
		}
		in.close()
	}
	// A failed write may come before the connection knows that its server is gone.
	var broken *net.OpError
	return nil, unavailable(err.Error(), errors.As(err, &broken) || c.conn.IsReconnecting())
}

// first returns the first answer that is no receipt, with its frame if it has a body.
func (in *inbox) first(ctx context.Context) (*nats.Msg, *Frame, *Error) {
	for {
		select {
		case <-ctx.Done():
			return nil, nil, in.silence()
		case message := <-in.messages:
			if len(message.Data) == 0 {
				return message, nil, nil
			} else if frame, err := decode(message.Data); frame != nil || err != nil {
				return message, frame, err
			}
		}
	}
}

// silence says why nothing has come. A refused subscription shows only as the connection's last error.
func (in *inbox) silence() *Error {
	if err := in.conn.LastError(); err != nil {
		text := strings.ToLower(err.Error())
		if strings.Contains(text, "permissions violation") && strings.Contains(text, strings.ToLower(in.subscription.Subject)) {
			return unavailable(err.Error(), false)
		}
	}
	return lost(silent)
}

func (in *inbox) close() {
	close(in.closed)
	_ = in.subscription.Unsubscribe() // It fails only if the connection is closing.
}

func isNoResponders(message *nats.Msg) bool {
	return len(message.Data) == 0 && message.Header.Get("Status") == "503"
}
