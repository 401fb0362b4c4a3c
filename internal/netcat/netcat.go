// Package netcat joins a reader and a writer to a stream, and makes sure that a
// transfer which broke looks broken at both ends.
package netcat

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/stream"
)

const (
	bufferSize = 256 << 10
	// probeEvery is how soon a side that waits for its input hears of a dead peer.
	probeEvery = 500 * time.Millisecond
)

// Progress counts the bytes of a transfer while it runs.
type Progress struct{ Sent, Received atomic.Int64 }

// Join copies in to conn and conn to out, and closes conn. It returns nil only
// when both have ended and the peer has read all that was sent.
//
// After a failure it does not wait for a Read of in or a Write to out to return.
func Join(ctx context.Context, conn *stream.Conn, in io.Reader, out io.Writer, p *Progress) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var inputEnded atomic.Bool
	done := make(chan error, 2)
	go func() {
		err := pour(conn, in, &p.Sent, "send", "input")
		if inputEnded.Store(true); err == nil {
			err = blame("send", conn.Shutdown())
		}
		done <- err
	}()
	go func() {
		// The peer's Shutdown returns when this reads the end, so only after the last write to out.
		done <- pour(out, conn, &p.Received, "output", "receive")
		for tick := time.Tick(probeEvery); !inputEnded.Load() && ctx.Err() == nil; <-tick {
			if _, err := conn.Write(nil); err != nil && !inputEnded.Load() {
				cancel(blame("send", err))
			}
		}
	}()
	for range cap(done) {
		var err error
		select {
		case err = <-done:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		if err != nil {
			_ = conn.Abort()
			return err
		}
	}
	return conn.Close()
}

// pour is io.Copy that counts as it goes, and says which end failed.
func pour(to io.Writer, from io.Reader, count *atomic.Int64, toName, fromName string) error {
	buf := make([]byte, bufferSize)
	for {
		n, err := from.Read(buf)
		if n > 0 {
			if _, err := to.Write(buf[:n]); err != nil {
				return blame(toName, err)
			}
			count.Add(int64(n))
		}
		if err == io.EOF {
			return nil
		} else if err != nil {
			return blame(fromName, err)
		}
	}
}

func blame(what string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s failed: %w", what, err)
}
