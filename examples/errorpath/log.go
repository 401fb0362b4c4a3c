// Package errorpath is a small application whose failures are hard to bring
// about on real adapters. Its tests show how package verbenatest reaches each.
package errorpath

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena"
)

// What a caller of Append must tell apart.
var (
	ErrFull        = errors.New("the log is full")
	ErrFenced      = errors.New("the replica has withdrawn the log") // step down
	ErrUnreachable = errors.New("the replica is unreachable")        // try another
)

// A Log appends records to a replica's memory.
type Log struct {
	Conn    *verbena.Conn
	Replica verbena.Remote
	// Committed counts the bytes that the replica is known to have.
	Committed int
}

// Append writes a record after the last one.
func (l *Log) Append(ctx context.Context, record verbena.Span) error {
	place := l.Replica.Slice(l.Committed, l.Committed+record.Len())
	if place == (verbena.Remote{}) {
		return ErrFull
	}
	err := l.Conn.Write(ctx, record, place)
	switch {
	case err == nil:
		l.Committed += record.Len()
		return nil
	case errors.Is(err, verbena.StatusRemoteAccess):
		return fmt.Errorf("%w: %w", ErrFenced, err)
	case l.Conn.Err() != nil:
		return fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return err
}
