package stream

import (
	"io"
	"os"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena"
)

func TestShutdownIsAReceipt(t *testing.T) {
	const text = "hello"
	eachLink(t, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			name string
			read int
			then func(*Conn) error
			want error
		}{
			{"reads to the end", len(text), func(c *Conn) error { _, err := io.ReadAll(c); return err }, nil},
			{"reads all and closes", len(text), (*Conn).Close, nil},
			{"reads all and aborts", len(text), (*Conn).Abort, verbena.ErrDisconnected},
			{"closes early", 2, (*Conn).Close, verbena.ErrDisconnected},
		} {
			t.Run(c.name, func(t *testing.T) {
				a, b := r.pair(t)
				must(io.WriteString(a, text))
				must(io.ReadFull(b, make([]byte, c.read)))
				wantErr(t, a.SetWriteDeadline(time.Now().Add(10*time.Millisecond)), nil)
				wantErr(t, a.Shutdown(), os.ErrDeadlineExceeded)

				wantErr(t, a.SetWriteDeadline(time.Time{}), nil)
				done := make(chan error)
				go func() { done <- a.Shutdown() }()
				wantErr(t, c.then(b), nil)
				wantErr(t, <-done, c.want)
			})
		}
	})
}
