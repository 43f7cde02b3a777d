// Driver makes one call for the tests in tests/clients, and prints what the client yields.
//
//	driver NATS_URL CALL_FILE
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"inferry"
)

type call struct {
	Kind, Model, Tenant, Traceparent string
	Job                              inferry.Job
	Whole                            bool
	LeaveAfter                       *int `json:"leave_after"`
	PauseMs                          int  `json:"pause_ms"`
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: driver NATS_URL CALL_FILE")
	}
	file, err := os.Open(os.Args[2])
	check(err)
	var c call
	decoder := json.NewDecoder(file)
	decoder.UseNumber() // A float64 would round a large seed.
	check(decoder.Decode(&c))
	conn, err := nats.Connect(os.Args[1], nats.ReconnectWait(200*time.Millisecond), nats.MaxReconnects(-1))
	check(err)
	defer conn.Close()
	client := inferry.New(conn)
	client.Tenant = c.Tenant

	var failure *inferry.Error
	if err := c.run(inferry.WithTrace(context.Background(), c.Traceparent, ""), client); errors.As(err, &failure) {
		emit(map[string]any{"type": "error", "code": failure.Code, "kind": failure.Kind, "message": failure.Message})
	} else {
		check(err)
	}
	emit(map[string]any{"type": "end"})
	_, err = io.Copy(io.Discard, os.Stdin)
	check(err)
}

func (c call) run(ctx context.Context, client *inferry.Client) error {
	whole, start := client.Chat, client.StreamChat
	switch c.Kind {
	case "completion":
		whole, start = client.Complete, client.StreamComplete
	case "embedding":
		whole, start = client.Embed, client.StreamEmbed
	}
	if c.Whole {
		answer, err := whole(ctx, c.Model, c.Job)
		if err == nil {
			emit(struct {
				Type string `json:"type"`
				*inferry.Answer
			}{"result", answer})
		}
		return err
	}
	stream := start(ctx, c.Model, c.Job)
	defer stream.Close()
	for count := 0; (c.LeaveAfter == nil || count < *c.LeaveAfter) && stream.Next(); count++ {
		if emit(stream.Frame()); count == 0 {
			time.Sleep(time.Duration(c.PauseMs) * time.Millisecond)
		}
	}
	return stream.Err()
}

func emit(line any) { check(json.NewEncoder(os.Stdout).Encode(line)) }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
