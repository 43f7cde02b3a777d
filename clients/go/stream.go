package inferry

import (
	"context"
	"sync"
)

const maxBacklog = 8 << 20

// Stream yields a job's frames to one reader. Any goroutine may close it.
type Stream struct {
	ctx     context.Context
	cancel  context.CancelFunc
	frame   *Frame
	err     error
	arrived chan struct{}
	ended   chan struct{}
	outcome error // Set before ended is closed.

	mu      sync.Mutex
	backlog []*Frame
	bytes   int
	room    chan struct{} // Set while the job waits for the reader.
}

func (c *call) stream(ctx context.Context) *Stream {
	s := &Stream{arrived: make(chan struct{}, 1), ended: make(chan struct{})}
	s.ctx, s.cancel = context.WithCancel(ctx)
	go func() {
		defer close(s.ended)
		s.outcome = c.run(s.ctx, s)
	}()
	return s
}

// Next waits for a frame. It returns false after "done", on a failure, or once the context has ended.
func (s *Stream) Next() bool {
	if s.err != nil || s.frame != nil && s.frame.Done != nil {
		return false
	}
	for hasEnded := false; s.ctx.Err() == nil; {
		if s.frame = s.take(); s.frame != nil {
			return true
		} else if hasEnded {
			s.err = s.outcome
			return false
		}
		select {
		case <-s.arrived:
		case <-s.ended:
			hasEnded = true
		}
	}
	s.err = s.ctx.Err()
	return false
}

// Frame returns the frame that Next has found.
func (s *Stream) Frame() *Frame { return s.frame }

// Err says why Next returned false: nil after "done", else an *Error or the context's error.
func (s *Stream) Err() error { return s.err }

// Close cancels the job if it still runs.
func (s *Stream) Close() {
	s.cancel()
	<-s.ended
}

func (s *Stream) take() *Frame {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.backlog) == 0 {
		return nil
	}
	frame := s.backlog[0]
	s.backlog[0], s.backlog = nil, s.backlog[1:]
	// Not at the first free byte, or each frame would cost a replay.
	if s.bytes -= frame.size; s.room != nil && s.bytes <= maxBacklog/2 {
		close(s.room)
		s.room = nil
	}
	return frame
}

func (s *Stream) give(frame *Frame) (room <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog = append(s.backlog, frame)
	if s.bytes += frame.size; s.bytes >= maxBacklog {
		s.room = make(chan struct{})
	}
	select {
	case s.arrived <- struct{}{}:
	default:
	}
	return s.room
}

func (s *Stream) restart() bool { return false }
