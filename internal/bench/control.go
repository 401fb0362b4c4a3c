package bench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena"
)

// greeting is the private data of a control connection. Its number changes with the protocol.
const greeting = "verbena bench 1"

// The steps that a client asks for. The server answers each but the last.
const (
	stepStart  = "start"
	stepRound  = "round"
	stepCheck  = "check"
	stepFinish = "finish"
	stepLeave  = "leave"
)

// A message is a step or its answer.
type message struct {
	Step   string   `json:",omitempty"`
	Spec   *Spec    `json:",omitempty"`
	Seed   uint64   `json:",omitempty"`
	Counts []uint64 `json:",omitempty"` // the messages that each lane moved in the round

	Port      uint16     `json:",omitempty"` // where the lanes connect
	Footprint *Footprint `json:",omitempty"`
	Error     string     `json:",omitempty"`
	Mismatch  bool       `json:",omitempty"`
}

const (
	maxControl = 8 << 10
	heartbeat  = 2 * time.Second
	// lastWord bounds the wait to tell or hear why the other side gave up.
	lastWord = time.Second
)

func controlConfig() *verbena.ConnConfig {
	return &verbena.ConnConfig{Data: []byte(greeting), MaxMessage: maxControl, QP: verbena.QPConfig{RecvDepth: 2, SendDepth: 4}}
}

// A control is the connection over which the two sides keep in step.
type control struct {
	conn *verbena.Conn
	buf  [maxControl]byte
}

// watch returns a context that ends with the connection. An empty write now and
// then finds out a peer that has vanished from the network.
func (c *control) watch(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		tick := time.NewTicker(heartbeat)
		defer tick.Stop()
		for {
			select {
			case <-tick.C:
				_ = c.conn.Write(context.Background(), verbena.Span{}, verbena.Remote{})
			case <-c.conn.Done():
				cancel(c.conn.Err())
				return
			case <-ctx.Done():
				return
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

func (c *control) send(ctx context.Context, m message) error {
	b, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return c.conn.Send(ctx, b)
}

// receive returns the next message, or the error that it carries.
func (c *control) receive(ctx context.Context) (message, error) {
	n, err := c.conn.Receive(ctx, c.buf[:])
	if err != nil {
		return message{}, err
	}
	return parseMessage(c.buf[:n])
}

func parseMessage(b []byte) (m message, err error) {
	switch err := json.Unmarshal(b, &m); {
	case err != nil:
		return m, fmt.Errorf("the peer is not verbena bench: %w", err)
	case m.Error != "":
		return m, &peerError{m.Error, m.Mismatch}
	case m.Step == stepStart && m.Spec == nil:
		return m, errors.New("the client described no measurement")
	case m.Step == stepStart:
		return m, m.Spec.Check()
	}
	return m, nil
}

func (c *control) call(ctx context.Context, m message) (message, error) {
	if err := c.send(ctx, m); err != nil {
		return message{}, err
	}
	return c.receive(ctx)
}

// giveUp tells the peer of a failure, and returns the best account of it: this
// side's may be only an effect of the peer's.
func (c *control) giveUp(err error) error {
	if _, ok := errors.AsType[*peerError](err); ok {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), lastWord)
	defer cancel()
	mismatch := errors.Is(err, ErrMismatch)
	_ = c.send(ctx, message{Error: err.Error(), Mismatch: mismatch})
	if !errors.Is(err, verbena.StatusFlushed) && !errors.Is(err, context.Canceled) && !errors.Is(err, verbena.ErrDisconnected) {
		return err
	}
	if _, why := c.receive(ctx); why != nil && ctx.Err() == nil {
		return why
	}
	return err
}

// A peerError is a failure on the other side.
type peerError struct {
	text     string
	mismatch bool
}

func (e *peerError) Error() string        { return "the peer reports: " + e.text }
func (e *peerError) Is(target error) bool { return e.mismatch && target == ErrMismatch }
