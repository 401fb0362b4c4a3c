package errorpath

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
	"github.com/verbena-rdma/verbena/verbenatest"
)

const record = "record. "

type rig struct {
	*verbenatest.Pair
	log     Log
	replica *verbena.Region
	record  verbena.Span
}

// newRig returns a log with room for so many records.
func newRig(t *testing.T, records int) *rig {
	// By default, a cut link would take four seconds to show.
	p := verbenatest.NewPair(t, &verbenatest.Options{
		Conn: verbena.ConnConfig{Retry: verbena.Retry{Timeout: 100 * time.Millisecond}},
	})
	r := &rig{Pair: p, replica: p.Server.Alloc(records * len(record)), record: p.Client.Alloc(len(record)).Span()}
	r.log = Log{Conn: p.Client.Conn, Replica: r.replica.Remote()}
	copy(r.record.Bytes(), record)
	return r
}

func TestFailureCommitsNothing(t *testing.T) {
	for name, c := range map[string]struct {
		cause func(*rig)
		want  error
	}{
		"cut link":        {func(r *rig) { r.SetFaults(verbena.Faults{Down: true}) }, ErrUnreachable},
		"replica stopped": {func(r *rig) { r.Server.Device.Close() }, ErrUnreachable},
		"key revoked":     {func(r *rig) { r.replica.Close() }, ErrFenced},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, 4)
			if err := r.log.Append(t.Context(), r.record); err != nil {
				t.Fatal(err)
			}
			c.cause(r)
			for range 2 { // a broken connection keeps its first cause
				if err := r.log.Append(t.Context(), r.record); !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
			}
			if r.log.Committed != len(record) {
				t.Errorf("%d bytes are committed, want one record", r.log.Committed)
			}
		})
	}
}

func TestAdapterFailsMidway(t *testing.T) {
	r := newRig(t, 10)
	if err := r.Client.Device.SetFaults(verbena.Faults{QPErrorAfter: 3}); err != nil {
		t.Fatal(err)
	}
	var err error
	for err == nil {
		err = r.log.Append(t.Context(), r.record)
	}
	if !errors.Is(err, ErrUnreachable) || r.log.Committed != 3*len(record) {
		t.Errorf("got %v after %d bytes", err, r.log.Committed)
	}
}

func TestLossyLinkFillsTheLog(t *testing.T) {
	r := newRig(t, 20)
	r.SetFaults(verbena.Faults{Drop: 0.05, Duplicate: 0.1, Seed: 7})
	var err error
	for err == nil {
		err = r.log.Append(t.Context(), r.record)
	}
	if got := string(r.replica.Bytes()); !errors.Is(err, ErrFull) || got != strings.Repeat(record, 20) {
		t.Errorf("got %v, and the replica has %q", err, got)
	}
}
